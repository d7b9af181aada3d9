"""Secure sums: the master learns a sum over the sites, and no site's part of it.

This is the protocol of Bonawitz et al. (2017). `client.py` is a site's half and `server.py` the master's. Neither knows
how the messages travel. A sum has at most 1,000 sites. By default it needs all of them, and takes three steps:

1. Each site makes a new X25519 key. With its P-256 key, it signs that and the terms: the run, the round, the attempt,
   the purpose, the sites with their cohorts, the scale, and hashes of the model and the settings that it has received.
2. Each site checks all signatures against its own hashes, and that no two keys are the same. It derives a seed for
   each peer by HKDF. It uploads its input plus or minus an AES-CTR mask for each peer, plus a mask of its own.
3. The master writes down the sites. Each site records the opening on its own disk (`record.py`), and then gives the
   seed of its own mask. Without that mask, the master could call an upload late, go on without it, and open it later.

Under `round.min_sites`, the master's half is `threshold.py`, and a sum takes five steps. Before its upload, each site
deals shares of its seed and of its key to all (`shares.py`). After the uploads, each signs one list of survivors. Once
enough have signed the same, each gives up its shares of the survivors' seeds and of the other members' keys.

Large tensors travel as 32-bit integers (`values.py`). Their scale is a power of two, and each site rounds at random
and without bias, so that a coarse scale silences no site. Weights, metrics and small buffers travel as numbers of 128
bits or more, which need no scale (`figures.py`).
"""
