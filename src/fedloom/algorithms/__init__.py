"""Federated algorithms, and the pieces that combine with them."""

BUILT_IN = {
    "fedavg": "fedloom.algorithm:Algorithm",
    "fedkseed": "fedloom.algorithms.kseed.algorithm:FedKSeed",
    "fednova": "fedloom.algorithms.fednova:FedNova",
    "fedprox": "fedloom.algorithms.fedprox:FedProx",
    "scaffold": "fedloom.algorithms.scaffold:Scaffold",
}
