"""YAML as people write it: `1e-3` is a number, and a key given twice is an error."""

import re
from pathlib import Path
from typing import Any

import yaml

from fedloom.errors import InputError
from fedloom.system.decoding import UTF_8, WINDOWS_1252, decode, refuse_lines_in_utf8
from fedloom.system.files import read_start

MAX_BYTES = 1 << 20
MAX_DIGITS = 100
# These hold once aliases are expanded.
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = MAX_BYTES

_TAG = "tag:yaml.org,2002:"
#: YAML's standard tags, and the kind of node that each fits.
_KINDS: dict[str, type[yaml.Node]] = {
    **{
        _TAG + name: yaml.ScalarNode for name in ("str", "int", "float", "bool", "null", "merge", "timestamp", "binary")
    },
    **{_TAG + name: yaml.SequenceNode for name in ("seq", "omap", "pairs")},
    **{_TAG + name: yaml.MappingNode for name in ("map", "set")},
}


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Stop reading as soon as a limit is passed."""
        self.depth += 1
        if index is not None:  # keys have no index
            self.values += 1
        if self.depth > MAX_DEPTH:
            raise _refusal(f"nested over {MAX_DEPTH} deep", self.get_mark())
        if self.values > MAX_VALUES:
            problem = f"holds over {MAX_VALUES:,} values; keep data in a file of its own"
            raise _refusal(problem, self.peek_event().start_mark)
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
# No two parts of a rule may match the same digits, or a long word that is nearly a number takes quadratic time.
_INTEGER = re.compile(r"[-+]?\d+(_\d{3})*$")
_FLOAT = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF))$")
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(f"{_TAG}int", _INTEGER, list("-+0123456789"))
    _side.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+0123456789."))
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))
_Loader.add_constructor(f"{_TAG}merge", lambda loader, node: node.value)  # `<<` merges only as a key
# JSON writes a character such as an emoji as two escapes, which YAML would leave apart.
_Loader.add_constructor(
    f"{_TAG}str", lambda loader, node: node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
)


class _WordLoader(_Loader):
    """Leaves `yes`, `no`, `on` and `off` as they are written, since NO may be a column or a country."""


_WordLoader.add_constructor(
    f"{_TAG}bool", lambda loader, node: {"true": True, "false": False}.get(node.value.lower(), node.value)
)
_TAB_OR_QUOTED = re.compile(r"""("(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?)|\t""")


def _fits_its_tag(node: yaml.Node) -> bool:
    name = node.tag.removeprefix(_TAG)
    if not isinstance(node, _KINDS.get(node.tag, ())):
        return False
    if name == "set":  # PyYAML would drop the values
        return all(value.tag == f"{_TAG}null" for _, value in node.value)
    return name not in ("omap", "pairs") or all(isinstance(item, yaml.MappingNode) for item in node.value)


def _check_tag(node: yaml.Node) -> None:
    if not _fits_its_tag(node):
        tag = node.tag.replace(_TAG, "!!")
        problem = f"the tag {tag:.80} has no meaning here. Remove it, or put the value in quotes if it is text"
        raise _refusal(problem, node.start_mark)


def _scalar(loader: _Loader, node: yaml.ScalarNode) -> Any:
    name = node.tag.removeprefix(_TAG)
    if name == "int" and sum(map(str.isdigit, node.value)) > MAX_DIGITS:
        raise _refusal(f"a whole number has over {MAX_DIGITS} digits; put it in quotes if it is text", node.start_mark)
    unfit = _refusal(f"{node.value!r:.80} does not fit its tag !!{name}. Remove the tag", node.start_mark)
    # PyYAML would make null of any text, and add up a float such as 1:30 in base 60.
    if (name == "null" and node.value.lower() not in ("", "~", "null")) or (name == "float" and ":" in node.value):
        raise unfit
    try:
        return loader.construct_object(node)
    except (ValueError, LookupError, AttributeError, yaml.MarkedYAMLError):
        raise unfit from None


def _check_keys(loader: _Loader, mapping: yaml.MappingNode) -> None:
    lines: dict[Any, int] = {}
    for key, _ in mapping.value:
        _check_tag(key)
        if not isinstance(key, yaml.ScalarNode):
            raise _refusal("a key must be a word", key.start_mark)
        spellings = (key.value, _scalar(loader, key))  # 1 and "1" are one key, and so are `no` and `false`
        for spelling in spellings:
            if spelling in lines:
                problem = f"the key '{key.value:.80}' is given twice (first on line {lines[spelling]}); keep one"
                raise _refusal(problem, key.start_mark)
        lines |= dict.fromkeys(spellings, key.start_mark.line + 1)


def _check(loader: _Loader, root: yaml.Node, depth: int) -> None:
    """Refuse wrong tags, repeated keys, and aliases that expand past the limits, before any list or dict is built."""
    pending = [(root, depth)]
    values = 0
    characters = 0
    while pending:
        node, depth = pending.pop()
        values += 1
        _check_tag(node)
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
            _scalar(loader, node)
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        else:
            assert isinstance(node, yaml.MappingNode)
            _check_keys(loader, node)
            characters += sum(len(key.value) for key, _ in node.value)
            pending += [(value, depth + 1) for _, value in node.value]
        if values + len(pending) > MAX_VALUES or depth > MAX_DEPTH:
            raise _refusal(f"expands to over {MAX_VALUES:,} values or {MAX_DEPTH} levels", node.start_mark)
        if characters > MAX_CHARACTERS:
            raise _refusal(f"expands to over {MAX_CHARACTERS:,} characters; use fewer aliases", node.start_mark)


def parse(text: str, source: str, under: int = 0, words: bool = False) -> Any:
    """The value of `text`, which will lie `under` so many keys of a job. With `words`, `yes` and `no` are text."""
    if text.lstrip().startswith("{"):  # JSON allows tabs between its parts, and PyYAML does not.
        text = _TAB_OR_QUOTED.sub(lambda found: found[1] or " ", text)
    loader_class = _WordLoader if words else _Loader
    try:
        loader = loader_class(text)
        loader.depth = under
        root = loader.get_single_node()
        if root is None:
            return None
        _check(loader, root, under + 1)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        hint = "; use spaces, not tabs" if mark and text.startswith("\t", mark.index) else ""
        problem = " ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{source}, line {mark.line + 1 if mark else 1}: {problem:.300}{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two: a number in an escape or a directive
        raise InputError(f"{source} is not YAML: {str(error).splitlines()[0]}") from None


def read(path: Path) -> Any:
    return parse(read_text(path), str(path))


def read_text(path: Path) -> str:
    raw = read_start(path, MAX_BYTES + 1, f"the job file {path}")
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a job file")
    text, encoding = decode(raw, [UTF_8, WINDOWS_1252])
    if text is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if encoding == WINDOWS_1252:
        refuse_lines_in_utf8(raw, path)
    # Text pasted from a web page has no-break spaces or a code fence, and editors leave tabs at the ends of lines.
    lines = text.replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a").splitlines()
    return "\n".join("" if line.startswith("```") else line.rstrip() for line in lines)


def dump(data: Any, compact: bool = False) -> str:
    """If `compact`, a list or a mapping that holds no other stands on one line."""
    flow_style = None if compact else False
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=MAX_BYTES, default_flow_style=flow_style)
