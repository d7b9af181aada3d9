"""`fedloom federation serve`: the coordinator that stays. It imports no torch and no job's code.

`scheduler` decides which of the runs in `store` go on, and `masters` keeps a confined process for each. `site_calls`
answers the sites and passes their streams on to those processes, and `user_service` answers the users. `master_link`
is what a run's master and the coordinator tell each other, and `master_side` is the master's half.
"""
