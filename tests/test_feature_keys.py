"""Outside `config/`, the key that switches a feature on is read in at most three files.

Other code gets the feature's part from the plan, or a fact that the plan or `config/` has derived.
"""

import ast
from collections import defaultdict
from functools import cache

import pytest
from test_imports import SOURCES

from fedloom.config.job import Job

LIMIT = 3
KEYS = [
    "asynchronous",
    "attack",
    "client.autocast",
    "client.compile",
    "client.cuda_graphs",
    "client.local",
    "client.lockstep",
    "client.state",
    "client.state_at",
    "client.switch",
    "cluster.group_size",
    "cluster.parallel",
    "compression",
    "eval.finetune",
    "eval.generate",
    "eval.per_client",
    "privacy",
    "round.min_clients",
    "round.on_error",
    "round.timeout",
    "server.aggregate",
    "server.clip",
    "server.weighting",
    "simulate",
]
#: Members of `Job` that only test one key's value.
SHORTHANDS = {"secure": "server.aggregate", "protects_clients": "privacy", "protects_examples": "privacy"}
#: Names that mean a key on a job's section, and something else on other objects.
AMBIGUOUS = {"autocast", "clip", "compile", "generate", "group_size", "local", "parallel", "per_client", "state"}
AMBIGUOUS |= {"switch", "timeout", "weighting"}
#: Other things whose attribute has the whole name of a key.
NAMESAKES = {("fedloom.master.store.folder", "self.privacy")}


def is_section(node, section, tree):
    """Whether an expression is that section of a job: `job.client`, or a name that the file has given to it."""
    if isinstance(node, ast.Attribute) and node.attr == section:
        owner = ast.unparse(node.value)
        return section == "cluster" or owner.endswith(("job", "was", "own"))
    its_class = f"{section.title()}Settings"
    names = {"cluster"} if section == "cluster" else set()
    for other in ast.walk(tree):
        if isinstance(other, ast.Assign) and isinstance(other.value, ast.Attribute):
            if other.value.attr == section and ast.unparse(other.value.value).endswith("job"):
                names.update(ast.unparse(target) for target in other.targets)
        elif isinstance(other, ast.arg) and other.annotation and ast.unparse(other.annotation) == its_class:
            names |= {other.arg, f"self._{other.arg}"}
    return ast.unparse(node) in names


def key_of_attribute(node, tree):
    if node.attr in SHORTHANDS:
        return SHORTHANDS[node.attr] if ast.unparse(node.value).endswith(("job", "was", "own")) else None
    for key in KEYS:
        section, _, name = key.rpartition(".")
        if name == node.attr and (name not in AMBIGUOUS or is_section(node.value, section, tree)):
            return key
    return None


def text_looked_up(node):
    """The text in `settings["privacy"]`, `settings.get("client.local")`, `getattr(job, "privacy")` and the like."""
    found = None
    if isinstance(node, ast.Subscript):
        found = node.slice
    elif isinstance(node, ast.Call):
        called = ast.unparse(node.func).rpartition(".")[2]
        if called in ("get", "_given", "_set_to") and node.args:
            found = node.args[0]
        elif called in ("getattr", "_value_of") and len(node.args) > 1:
            found = node.args[1]
    return found.value if isinstance(found, ast.Constant) and isinstance(found.value, str) else ""


def keys_read(source, module=""):
    tree = ast.parse(source)
    found = set()
    for node in ast.walk(tree):
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            continue
        if isinstance(node, ast.Attribute):
            key = key_of_attribute(node, tree)
            if key and (module, ast.unparse(node)) not in NAMESAKES:
                found.add(key)
        elif text := text_looked_up(node):
            found.update(key for key in KEYS if f"{text}.".startswith(f"{key}."))
    return found


@cache
def readers():
    modules = defaultdict(list)
    for module, path in SOURCES.items():
        if not module.startswith("fedloom.config."):
            for key in keys_read(path.read_text(), module):
                modules[key].append(module)
    return modules


@pytest.mark.parametrize("key", KEYS)
def test_a_key_is_read_in_few_files(key):
    value = Job(task="x", rounds=1)
    for name in key.split("."):
        value = getattr(value, name)  # it raises if the key has been renamed
    assert 1 <= len(readers()[key]) <= LIMIT, readers()[key]


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("self._job.client.local", {"client.local"}),
        ("settings = job.client\nsettings.state", {"client.state"}),
        ("def f(settings: ClientSettings): settings.state", {"client.state"}),
        ("cluster.parallel", {"cluster.parallel"}),
        ("run.job.secure", {"server.aggregate"}),
        ("job.protects_examples()", {"privacy"}),
        ("flatten(job).get('privacy.unit')", {"privacy"}),
        ("getattr(job, 'simulate')", {"simulate"}),
        ("client.state, server.state, job.client.clip, placement.local, request.timeout", set()),
    ],
)
def test_each_way_to_read_a_key_is_found(source, keys):
    assert keys_read(source) == keys
