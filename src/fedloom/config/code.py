"""A checksum of the user's own code, by which runs from before and after an edit are told apart."""

import ast
import contextlib
import functools
import inspect
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from fedloom.config.components import Component

#: Among a run's checksums of files.
CODE = "code"
#: Stands in a job where the file or module would, for a class that no other process can import.
IN_MEMORY = "<memory>:"


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _runs_only_as_script(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


@functools.lru_cache(maxsize=256)
def _parse(source: bytes) -> tuple[str, list[tuple[int, str]]]:
    """The code without comments and spacing, and each name that it may import with its number of leading dots."""
    tree = ast.parse(source)
    tree.body = [node for node in tree.body if not _runs_only_as_script(node)]
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
    return ast.unparse(tree), imports


def _files_of(name: str, folder: Path) -> Iterator[Path]:
    """The files that importing a dotted name from this folder may run."""
    for part in name.split("."):
        yield folder / f"{part}.py"
        folder = folder / part
        yield folder / "__init__.py"


def _file_texts(component: Component[Any]) -> list[str]:
    """The code of the file that the job names, and of all that it imports from its own or its package's folder."""
    if component.source:
        first = component.source
        root = first.parent
        package = ""
    else:
        module = component.name.rpartition(":")[0]
        origin = getattr(sys.modules.get(module), "__file__", None)
        if origin is None:
            return []
        first = Path(origin)
        package = module.partition(".")[0]
        depth = module.count(".")
        if first.stem == "__init__":
            depth += 1
        root = first.parents[depth]
    texts: dict[Path, str] = {}
    waiting = [first]
    while waiting:
        file = waiting.pop()
        if file in texts or not file.is_file():
            continue
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # an import that never runs may name any file
            texts[file], imports = _parse(file.read_bytes())
            for level, imported in imports:
                top = imported.partition(".")[0]
                is_beside_the_code = top != "fedloom" and not is_installed(str(root))
                if 0 < level <= len(file.parents):
                    waiting += _files_of(imported, file.parents[level - 1])
                elif top == package or is_beside_the_code:
                    waiting += _files_of(imported, root)
    return sorted(texts.values())


def _bytecode(value: Any) -> Any:
    """A function's code, or one of its constants, as comparable data with no line numbers."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_bytecode(constant) for constant in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _plain(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | None) or (isinstance(value, tuple) and all(map(_plain, value)))


def _method_texts(cls: type) -> list[str]:
    """The code of a class, and of the classes and functions of its script or notebook that it uses.

    The rest of the script is left out, since it also holds the calls that start runs.
    """
    texts = []
    reached: list[Any] = [owner for owner in cls.__mro__ if not owner.__module__.startswith("fedloom.")]
    for found in reached:  # the loop adds to this list
        if isinstance(found, type):
            members = {name: value for name, value in vars(found).items() if not name.startswith("__")}
            texts += [repr(item) for item in members.items() if _plain(item[1])]
            methods = [value for value in vars(found).values() if isinstance(value, FunctionType | staticmethod)]
            used = [*map(inspect.unwrap, methods), *found.__bases__]
        else:
            defaults = [*(found.__defaults__ or ()), *(found.__kwdefaults__ or {}).values()]
            texts.append(repr((found.__name__, _bytecode(found.__code__), list(filter(_plain, defaults)))))
            used = [found.__globals__.get(name) for name in _names_in(found.__code__)]
        for other in used:
            is_own = isinstance(other, type | FunctionType) and other.__module__ == found.__module__
            if is_own and other not in reached:
                reached.append(other)
    return texts


def code_checksum(components: Iterable[Component[Any]]) -> dict[str, int]:
    """Under the key `CODE`, or empty if all are built in. Comments, spacing and where the files lie do not count."""
    texts = []
    for component in components:
        if component.name.startswith(IN_MEMORY):
            texts += _method_texts(component.cls)
        elif ":" in component.name and not component.name.startswith("fedloom."):
            texts += _file_texts(component)
    return {CODE: zlib.crc32("\0".join(texts).encode(errors="backslashreplace"))} if texts else {}


def edited_files(before: Mapping[str, int], now: Mapping[str, int]) -> list[str]:
    """What has changed in effect between two sets of a run's checksums, in words."""
    keys = before.keys() & now.keys()
    if CODE in keys:
        keys -= {"task", "algorithm"}  # These checksums of whole files count comments too.
    changed = [key for key in sorted(keys) if before[key] != now[key]]
    return ["the code of the task or the algorithm" if key == CODE else f"the {key} file" for key in changed]
