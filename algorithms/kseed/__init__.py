"""FedKSeed."""
