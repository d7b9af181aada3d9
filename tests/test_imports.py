"""Which source folder may import which."""

import ast
import configparser
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENGINE = {"core", "protos", "transport", "algorithms"}
MAY_IMPORT = {
    "core": set(),
    "protos": set(),
    "algorithms": {"core"},
    "datasets": {"core"},
    "tasks": {"core", "datasets"},
    "transport": {"core", "protos"},
    "master": ENGINE,
    "worker": ENGINE,
    "report": {"core"},
}
FOLDERS = {*MAY_IMPORT, "launch"}
FORWARDERS = {ROOT / "core" / "__init__.py", ROOT / "core" / "__main__.py"}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_arrows(folder):
    paths = set((ROOT / folder).rglob("*.py")) - FORWARDERS
    assert paths
    for path in paths:
        parts = {name.split(".")[1] for name in imported_modules(path) if name.startswith("fedloom.")}
        used = {part if part in FOLDERS else "core" for part in parts}
        assert used <= MAY_IMPORT[folder] | {folder}, path


@pytest.mark.parametrize("folder", ["master", "worker"])
def test_the_engine_names_no_algorithm(folder):
    for path in (ROOT / folder).rglob("*.py"):
        assert not [
            name for name in ("fedavg", "scaffold", "kseed", "fedprox", "fednova") if name in path.read_text().lower()
        ]


def test_every_package_is_installed_and_no_core_module_hides_a_folder():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {
        ".".join(["fedloom", *path.parent.relative_to(ROOT).parts]).replace(".core", "")
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("__init__.py")
    }
    assert set(setup["options"]["packages"].split()) == found
    assert not {path.stem for path in (ROOT / "core").glob("*.py")} & FOLDERS
