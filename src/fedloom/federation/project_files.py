"""The files that go with a job: the code that its imports reach, and those that `include` names."""

import ast
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path

from fedloom.config.job import Job
from fedloom.config.project import matches, split_pattern
from fedloom.errors import InputError
from fedloom.system.files import read_start

#: An offer can have 1 MiB in all, and 64 files, in UTF-8.
MAX_BYTES = 1 << 20
MAX_FILES = 64


def included_files(job: Job) -> tuple[Path | None, dict[str, str]]:
    """The folder that the patterns of `include` start from, and the text of their files by relative name."""
    root = None
    files: dict[str, str] = {}
    for rooted_pattern in job.include:
        folder, pattern = split_pattern(rooted_pattern)
        if folder == Path("/") or ".." in Path(pattern).parts or root not in (None, folder):
            raise InputError(f"include: {pattern!r:.80} leaves the job's folder. Give a pattern below that folder.")
        root = folder
        has_matched = False
        for name in matches(root, pattern):
            has_matched = True
            files[name] = _read_text(root, name)
            if len(files) > MAX_FILES:
                raise InputError(f"include: it names over {MAX_FILES} files. Narrow {pattern!r:.80}.")
        if not has_matched:
            raise InputError(f"include: no file in {root} matches {pattern!r:.80}. Mend the pattern, or remove it.")
    return root, dict(sorted(files.items()))


def _read_text(root: Path, name: str) -> str:
    content = read_start(root / name, MAX_BYTES + 1, f"include: {name}")
    if len(content) > MAX_BYTES:
        raise InputError(f"include: {name} has over {MAX_BYTES >> 20} MiB. Have each site name it in its site.yaml.")
    try:
        text = content.decode()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(
            f"include: {name} is no text in UTF-8, so nobody at a site could read it before approving. "
            "Have each site name it in its site.yaml."
        )
    return text


def with_neighbours(source: Path) -> dict[str, str]:
    """The text of the file, and of those beside or below it that its import statements reach, by relative name."""
    root = source.parent
    waiting = [source]
    found: dict[str, str] = {}
    while waiting:
        path = waiting.pop()
        name = path.relative_to(root).as_posix()
        if name in found or not path.is_file():
            continue
        try:
            found[name] = decode_source(path.read_bytes())
            tree = ast.parse(found[name])
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(f"{path} cannot be read as Python: {error}") from None
        for parts in _imports(tree, package=name.split("/")[:-1]):
            module = root
            for part in parts:  # importing a.b also imports a
                module = module / part
                waiting += [module.with_suffix(".py"), module / "__init__.py"]
    return found


def _imports(tree: ast.AST, package: list[str]) -> Iterator[list[str]]:
    """The dotted names that may be modules, each as its parts. `from a import b` gives a.b."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            for alias in node.names:
                yield [*start, *module, alias.name]
