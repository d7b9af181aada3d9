"""YAML as people write it: `1e-3` is a number, and a key given twice is an error."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from fedloom.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # counted after aliases are expanded

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested over {MAX_DEPTH} deep", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# YAML 1.1 reads 1e-3 as text, 010 as eight, 1:30 as ninety and 2026-01-01 as a date.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?\d{1,100}(_\d{3})*$"), list("-+0123456789"))
    _side.add_implicit_resolver(
        f"{_TAG}float", re.compile(r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF))$"), list("-+0123456789.")
    )
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))


def _check(root: yaml.Node) -> None:
    """Refuse repeated keys, and aliases that expand without bound, before anything is built."""
    pending, seen = [(root, 1)], 0
    while pending:
        node, depth = pending.pop()
        seen += 1
        if seen + len(pending) > MAX_VALUES or depth > MAX_DEPTH:
            problem = f"expands to over {MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.MarkedYAMLError(problem="a key must be a word", problem_mark=key.start_mark)
                if key.value in lines:
                    problem = f"the key '{key.value}' is given twice (first on line {lines[key.value]}); keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
                pending.append((value, depth + 1))


def parse(text: str, source: str) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        problem = " ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{source}, line {line}: {problem}{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source} is not YAML: {str(error).splitlines()[0]}") from None


def read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the job file {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a job file")
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")  # what Windows calls ANSI
    # Text pasted from a web page has no-break spaces or a code fence, and editors leave tabs at the ends of lines.
    lines = text.replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a").splitlines()
    return parse("\n".join("" if line.startswith("```") else line.rstrip() for line in lines), str(path))


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=MAX_BYTES)
