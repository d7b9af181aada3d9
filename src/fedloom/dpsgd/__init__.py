"""Example-level differential privacy: DP-SGD (Abadi et al. 2016) at the site.

A client has n examples, and B is the smaller of n and `batch_size` × `accumulate`. In each step:

1. Each example is in the batch with probability B/n, independently of the others.
2. Each goes through the model alone, and its gradient is clipped to the norm `clip`.
3. The sum gets Gaussian noise with the deviation `noise` × `clip`, and is divided by B.

With `privacy.unit: person`, read person for example: a person's gradient is the mean over their examples.

An epoch is n/B steps, rounded up. The batches and the noise follow from the site's secret, so whoever has that secret
can take the noise off. A client's round is paid for in the site's ledger before it trains.
"""
