"""Which part of the source may import which."""

import ast
import configparser
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HOMES = {ROOT / "src": ["fedloom"], ROOT: ["launch", "master", "protos", "worker"]}
BASE = {"errors", "system", "config", "model", "task"}
ENGINE = BASE | {"correction", "analysis"}
ENGINE |= {"evaluation", "algorithm", "program", "algorithms", "aggregation", "secure", "protos", "transport"}
ENGINE |= {"attacks", "aggregator", "dpsgd", "privacy", "refusals", "plan", "site"}
MAY_IMPORT = {
    "errors": set(),
    "tracker": set(),
    "protos": set(),
    "system": {"errors"},
    "config": {"errors", "system"},
    "task": {"errors", "model"},
    "model": BASE,
    "evaluation": BASE,
    "correction": BASE,
    "algorithm": BASE | {"correction"},
    "analysis": BASE,
    "analyses": BASE | {"analysis", "datasets", "tasks"},
    "program": BASE | {"algorithm", "analysis", "aggregator", "attacks"},
    "aggregator": BASE | {"algorithm", "aggregation"},
    "aggregators": {"aggregation"},
    "attacks": BASE | {"aggregation", "datasets", "site"},
    "algorithms": BASE | {"correction", "algorithm"},
    "secure": BASE | {"algorithm", "evaluation", "site"},
    "dpsgd": BASE | {"algorithm", "algorithms", "datasets"},
    "privacy": BASE | {"dpsgd", "evaluation"},
    "site": set(),
    "aggregation": BASE
    | {
        "aggregator",
        "analysis",
        "privacy",
        "dpsgd",
        "secure",
        "algorithm",
        "evaluation",
        "site",
        "protos",
        "transport",
    },
    "plan": BASE | {"aggregation", "aggregator", "attacks", "algorithm", "algorithms", "dpsgd", "evaluation"},
    "refusals": ENGINE - {"program", "protos", "transport"},
    "datasets": BASE,
    "tasks": BASE | {"datasets", "evaluation"},
    "stats": BASE | {"dpsgd", "secure", "tasks"},
    "transport": BASE | {"evaluation", "protos"},
    "master": ENGINE | {"datasets"},  # for the table of simulate.seconds
    "worker": ENGINE,
    "federation": ENGINE | {"analyses", "datasets", "tasks", "stats", "master", "worker", "report"},
    "report": BASE | {"evaluation", "tracker", "privacy"},
}


def name_of(path, home):
    name = ".".join(path.relative_to(home).with_suffix("").parts).removesuffix(".__init__")
    return name if home != ROOT else f"fedloom.{name}"


SOURCES = {
    name_of(path, home): path
    for home, folders in HOMES.items()
    for folder in folders
    for path in (home / folder).rglob("*.py")
    if "templates" not in path.parts
}


def imported_by(module):
    """Also what it imports inside a function, or for type checkers alone."""
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in SOURCES else node.module for name in names}
    return (found & SOURCES.keys()) - {module}


def part_of(module):
    return module.partition(".")[2].partition(".")[0]


def test_arrows():
    for module in SOURCES:
        if (part := part_of(module)) not in ("", "__main__", "launch"):
            assert set(map(part_of, imported_by(module))) <= MAY_IMPORT[part] | {part}, module


def test_no_import_circle():
    order = graphlib.TopologicalSorter({module: imported_by(module) for module in SOURCES}).static_order()
    assert set(order) == SOURCES.keys()


@pytest.mark.parametrize("folder", ["master", "worker"])
def test_the_engine_names_no_algorithm(folder):
    names = "fedavg|scaffold|kseed|fedprox|fednova|feddyn|ditto|fedrep|ifca|krum|glm|kaplan|backdoor|sign_flip"
    for path in (ROOT / folder).rglob("*.py"):
        assert not re.findall(names, path.read_text().lower()), path


def test_every_package_is_installed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    packages = {name for name, path in SOURCES.items() if path.name == "__init__.py"}
    assert set(setup["options"]["packages"].split()) == packages
