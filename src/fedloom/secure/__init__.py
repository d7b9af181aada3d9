"""Secure sums (Bonawitz et al. 2017, with a threshold of all sites): the master learns a sum, and no site's part of it.

`party` is a site's half of the protocol and `opener` the master's. Neither knows how the `messages` travel.
"""
