"""Several organisations that train together: who they are, what each has agreed to, and what may leave a site.

The engine imports nothing from here.

- At the coordinator, `gate` authenticates the sites, `polls` offers them a job, and `reports` keeps their answers.
- At a site, `jobs` keeps the offers and the decisions, `policy` has the site's rules, and every message of its worker
  passes `egress`. What `fedloom site serve` imports of these needs no torch.
"""
