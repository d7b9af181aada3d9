"""The master's half of the relay, in which workers pass the model on and add up on the way back.

`routes.py`, `sum_tree.py` and `planner.py` decide, with no thread, socket or clock. `transfers.py` talks to workers.
"""
