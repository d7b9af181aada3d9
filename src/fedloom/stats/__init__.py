"""`fedloom stats`: whether the sites' data is alike.

A site turns its `rows` into `sums`, by the rules in `summing`. The master, in `pooling`, sees only those sums.
"""
