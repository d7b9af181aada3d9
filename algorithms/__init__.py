"""Federated algorithms, and the pieces that combine with them."""
