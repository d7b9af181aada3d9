"""Example-level differential privacy: DP-SGD (Abadi et al. 2016) at the site. `worker/trainers/private.py` runs it."""
