"""A worker of several ranks that share one model. Rank 0 talks to the master, and the others follow it."""
