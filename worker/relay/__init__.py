"""A worker's half of the relay. It decides nothing: the master says whom to ask for what.

All of it works in host memory, so that its threads never touch a GPU that is training.
"""
