"""Several organisations that train together: who they are, what each has agreed to, and what may leave a site.

The engine imports nothing from here. `gate` stands before a master, and `guard` and `executor` around a site's worker.
Those, `relay` and `handover` import torch, and the rest does not.
"""
