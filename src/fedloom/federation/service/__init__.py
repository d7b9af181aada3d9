"""`fedloom federation serve`: the coordinator that stays. It imports no torch and no job's code.

`scheduler` decides which of the runs in `store` go on, and `masters` keeps a confined process for each. `site_service`
answers the sites and passes their streams on to those processes, and `user_service` answers the users, whose files come
through `inbox`. A master begins in `entry`. `master_link` is what it and the coordinator tell each other, and
`master_side` is its half.
"""
