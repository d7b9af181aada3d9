"""Finding the class that a job names: a built-in one, `file.py:Class` or `module:Class`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import typing
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from fedloom.errors import InputError, suggest, user_code
from fedloom.jobfile import absolute

T = TypeVar("T")


def _import_file(path: Path) -> ModuleType:
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import its neighbours
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import_module(section: str, name: str, base: Path) -> ModuleType:
    if name.partition(".")[0] != "fedloom" and str(base) not in sys.path:
        sys.path.append(str(base))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"{section}: no module '{name}'. Install it, or write file.py:Class") from None
        raise


def find_class(
    section: str, name: str, kind: type[T], built_in: Mapping[str, str], base: Path
) -> tuple[str, type[T], Path | None]:
    """The name in its usual form, the class, and the file that it is in if the name gave one."""
    if ":" not in name and name.lower() not in built_in:
        hint = f"Write {name}:ClassName." if name.endswith(".py") else suggest(name, built_in)
        raise InputError(f"unknown {section} '{name}'. {hint} Your own is named as file.py:Class.")
    name = name if ":" in name else name.lower()
    place, _, class_name = built_in.get(name, name).rpartition(":")
    source = absolute(Path(place), base) if place.endswith(".py") else None
    if source and not source.is_file():
        raise InputError(f"{section}: the file {source} does not exist")
    with user_code(f"importing {place}"):
        module = _import_file(source) if source else _import_module(section, place, base)
    classes = {
        key: value
        for key, value in vars(module).items()
        if inspect.isclass(value) and not typing.get_args(value) and issubclass(value, kind)
    }
    if class_name not in classes:
        problem = f"{section}: {place} has no subclass of fedloom.{kind.__name__} named '{class_name}'."
        raise InputError(f"{problem} {suggest(class_name, classes)}" if classes else problem)
    if missing := sorted(getattr(classes[class_name], "__abstractmethods__", ())):
        raise InputError(f"{section}: {class_name} must define {' and '.join(f'{m}()' for m in missing)}")
    return f"{source}:{class_name}" if source else name, classes[class_name], source
