"""Example-level differential privacy: DP-SGD (Abadi et al. 2016) at the site. `worker/executors/private.py` runs it."""
