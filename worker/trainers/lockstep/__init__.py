"""`client.lockstep`: a group's clients take each step together, as one batched pass.

Each client gets the batches that it would get alone. In a pass, it gets random numbers of its own from torch, as for
dropout, but not the ones that it would get alone. A number that a pass draws from numpy or `random` is shared by all
the clients in that pass.
"""
