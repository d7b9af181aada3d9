"""The built-in algorithms, and what becomes of a client's optimizer state."""

BUILT_IN = {
    "fedavg": "fedloom.algorithm:Algorithm",
    "fedkseed": "fedloom.algorithms.kseed.algorithm:FedKSeed",
    "fednova": "fedloom.algorithms.fednova:FedNova",
    "fedprox": "fedloom.algorithms.fedprox:FedProx",
    "scaffold": "fedloom.algorithms.scaffold:Scaffold",
}
