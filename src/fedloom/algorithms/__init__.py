"""The built-in algorithms, which yours can subclass. Each loads on first use."""

import pkgutil
from typing import Any

BUILT_IN = {
    "ditto": "fedloom.algorithms.personal:Ditto",
    "fedavg": "fedloom.algorithm:Algorithm",
    "feddyn": "fedloom.algorithms.feddyn:FedDyn",
    "fedkseed": "fedloom.algorithms.kseed.algorithm:FedKSeed",
    "fednova": "fedloom.algorithms.fednova:FedNova",
    "fedprox": "fedloom.algorithms.fedprox:FedProx",
    "fedrep": "fedloom.algorithms.personal:FedRep",
    "ifca": "fedloom.algorithms.ifca:IFCA",
    "local": "fedloom.algorithms.baselines:Local",
    "pooled": "fedloom.algorithms.baselines:Pooled",
    "scaffold": "fedloom.algorithms.scaffold:Scaffold",
}


def __getattr__(name: str) -> Any:
    place = BUILT_IN.get(name.lower(), "")
    if not place.endswith(f":{name}"):
        raise AttributeError(f"module 'fedloom.algorithms' has no attribute {name!r}")
    return pkgutil.resolve_name(place)
