"""A job's task, algorithm or tracker: finding its class, and checking the job's arguments against its constructor."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType, UnionType
from typing import Annotated, Any, Generic, TypeVar

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from fedloom.config.job import Job, Named
from fedloom.config.jobfile import absolute
from fedloom.config.own_model import split_name, with_own_model
from fedloom.config.section import input_error
from fedloom.errors import InputError, suggest, user_code

T = TypeVar("T")
WORKER = "{worker}"
#: In a federation, `site:NAME` stands for a path that each site has given that name.
SITE = "site:"
_ARGUMENT_RULES = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
#: For a constructor's **kwargs that reach its parent's untouched, whose defaults and required keys then hold too.
ParentKeys = Annotated[Any, "passed on untouched"]


@dataclass(frozen=True)
class Component(Generic[T]):
    """A class and the arguments for it, as plain data with absolute paths and defaults filled in."""

    section: str
    name: str
    cls: type[T]
    options: dict[str, Any]
    #: The options that hold paths.
    path_keys: frozenset[str] = frozenset()
    defaults: dict[str, Any] = field(default_factory=dict)
    #: The class's file, if the job names one.
    source: Path | None = None

    def build(self, worker: int = 0) -> T:
        parameters, _ = _parameters(self.cls)
        arguments = {}
        for key, value in self.options.items():
            if key in self.defaults and value == self.defaults[key]:
                continue
            argument = _for_worker(value, worker)
            if key in parameters:
                argument = _validate(f"{self.section}.{key}", parameters[key].annotation, argument)
            arguments[key] = argument
        with user_code(f"{self.cls.__name__}()"):
            return self.cls(**arguments)

    def plain(self) -> dict[str, Any]:
        return {"name": self.name, **self.options}

    def portable(self) -> dict[str, Any]:
        """What must agree between hosts: no paths, and no place to import from."""
        name = f":{self.cls.__name__}" if ":" in self.name else self.name
        return {"name": name} | {key: value for key, value in self.options.items() if key not in self.path_keys}


def _parameters(cls: type) -> tuple[dict[str, inspect.Parameter], bool]:
    """The constructor's parameters with their annotations evaluated, and whether it takes any other."""
    classes = cls.__mro__[:-1]  # without `object`
    return _parameters_of([vars(owner)["__init__"] for owner in classes if "__init__" in vars(owner)])


def _signature(function: Callable[..., None]) -> inspect.Signature:
    """The function's annotations are left unevaluated, since they may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return inspect.signature(function)


def _parameters_of(inits: list[Callable[..., None]]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The parameters of the first constructor. If it has **kwargs, it is taken to pass them on to the next."""
    if not inits:
        return {}, False
    init, *parents = inits
    parameters = list(_signature(init).parameters.values())[1:]
    try:
        hints = typing.get_type_hints(init, include_extras=True)
    except NameError:  # annotations imported for type checkers alone
        hints = {parameter.name: Path for parameter in parameters if parameter.annotation == "Path"}
    own = {}
    kwargs = None
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            kwargs = parameter.name
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            own[parameter.name] = parameter.replace(annotation=hints.get(parameter.name, Any))
    if kwargs is None or not parents:
        return own, kwargs is not None
    inherited, takes_any = _parameters_of(parents)
    if hints.get(kwargs) == ParentKeys:
        return inherited | own, takes_any
    optional = {key: parameter.replace(default=_INHERITED) for key, parameter in inherited.items() if key not in own}
    return own | optional, takes_any


# The default of a parent's parameter: the subclass may well fill it in itself.
_INHERITED = object()


def _validate(key: str, annotation: Any, value: Any) -> Any:
    try:
        adapter = TypeAdapter(annotation, config=_ARGUMENT_RULES)
    except PydanticUserError:  # a model or dataclass brings its own rules
        adapter = TypeAdapter(annotation)
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise input_error(error, annotation, key) from None


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_map_leaves(function, item) for item in value]
    if not isinstance(value, dict):
        return function(value)
    if value == {"worker": None}:  # what YAML makes of an unquoted {worker}
        return function(WORKER)
    return {key: _map_leaves(function, item) for key, item in value.items()}


def _for_worker(value: Any, index: int) -> Any:
    def substitute(leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        return index if leaf == WORKER else leaf.replace(WORKER, str(index))

    return _map_leaves(substitute, value)


def by_worker(job: Job) -> bool:
    """Whether the task or the algorithm differs from worker to worker."""
    options = [job.task.options, job.algorithm.options]
    return bool(_for_worker(options, 0) != _for_worker(options, 1))


def _mentions(annotation: Any, kind: type) -> bool:
    return annotation is kind or any(_mentions(inner, kind) for inner in typing.get_args(annotation))


def _takes_names_or_numbers(annotation: Any) -> bool:
    inner = typing.get_args(annotation)
    is_union = typing.get_origin(annotation) in (UnionType, typing.Union)
    return (is_union and str in inner and int in inner) or any(map(_takes_names_or_numbers, inner))


def _fits(annotation: Any, value: Any) -> bool:
    try:
        _validate("", annotation, _for_worker(value, 0))
    except InputError:
        return False
    return True


def _with_words(value: Any, written: Any, keys_only: bool) -> Any:
    """`value`, with the words of `written`, such as `NO`, in place of the truth values that YAML made of them."""
    if isinstance(value, dict) and isinstance(written, dict) and len(value) == len(written):
        restored = {}
        for (key, item), (written_key, written_item) in zip(value.items(), written.items(), strict=True):
            if key in ("true", "false") and isinstance(written_key, str):  # as a key, a truth value has become text
                key = written_key
            restored[key] = _with_words(item, written_item, keys_only)
        return restored
    if isinstance(value, list) and isinstance(written, list):
        return [_with_words(item, own, keys_only) for item, own in zip(value, written, strict=True)]
    if isinstance(value, bool) and isinstance(written, str) and not keys_only:
        return written
    return value


def _as_meant(value: Any, written: Any, annotation: Any) -> Any:
    """YAML reads `NO` as false. Where the constructor takes text and no truth value, it is the word."""
    words = _with_words(value, written, keys_only=False)
    if words == value or not _fits(annotation, words):
        return value
    # Where a name may be a number too, false would pass for 0.
    would_pass_for_a_number = _takes_names_or_numbers(annotation) and not _mentions(annotation, bool)
    if would_pass_for_a_number or not _fits(annotation, value):
        return words
    return _with_words(value, written, keys_only=True) if _mentions(annotation, str) else value


def _resolve_paths(value: Any, annotation: Any, base: Path) -> tuple[Any, bool]:
    """`value` with its paths made absolute, and whether it had any."""
    if not _mentions(annotation, Path):
        return value, False
    # Where text is allowed too, such as a hub's model name, only what exists is a path.
    text_too = str in typing.get_args(annotation) and typing.get_origin(annotation) is not dict
    resolved = []

    def resolve(leaf: Any) -> Any:
        if not isinstance(leaf, str | Path):
            return leaf
        if str(leaf).startswith(SITE):
            resolved.append(Path(leaf))
            return leaf
        path = absolute(Path(leaf), base)
        if text_too and not Path(_for_worker(str(path), 0)).exists():
            return leaf
        resolved.append(path)
        return str(path)

    value = _map_leaves(resolve, value)
    has_paths = bool(resolved) or not text_too
    return value, has_paths


def _plain_defaults(parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    defaults = {}
    for key, parameter in parameters.items():
        if parameter.default is not parameter.empty and not callable(parameter.default):
            try:
                defaults[key] = to_jsonable_python(parameter.default)
            except PydanticSerializationError:
                continue  # it cannot be written in a job, and the constructor knows it
    return defaults


def load_component(
    section: str,
    spec: Named,
    kind: type[T],
    built_in: Mapping[str, str],
    base: Callable[[str], Path],
    cls: type[T] | None = None,
    written: Mapping[str, Any] = {},
) -> Component[T]:
    """Import what `spec` names and check its arguments. `base(key)` is where a relative path starts.

    `cls` is the class itself, when a program gives one in place of a name. `written` is the section of `JobFile.words`.
    """
    name = spec.name
    source = None
    if cls is None:
        name, cls, source = find_class(section, name, kind, built_in, base(f"{section}.name"))
    parameters, takes_any = _parameters(cls)
    if split_name(name)[0]:
        parameters.pop("model", None)
    for key in spec.options:
        if key not in parameters and not takes_any:
            raise InputError(f"unknown key '{section}.{key}'. {suggest(key, parameters)}")
    defaults = _plain_defaults(parameters)
    options = defaults | _map_leaves(lambda leaf: str(leaf) if isinstance(leaf, Path) else leaf, spec.options)
    path_keys = set()
    for key, parameter in parameters.items():
        if key not in options:
            if parameter.default is parameter.empty:
                raise InputError(f"the key '{section}.{key}' is missing: {cls.__name__} needs it")
            continue
        options[key] = _as_meant(options[key], written.get(key), parameter.annotation)
        options[key], is_path = _resolve_paths(options[key], parameter.annotation, base(f"{section}.{key}"))
        if is_path:
            path_keys.add(key)
        if key not in defaults or options[key] != defaults[key]:
            _validate(f"{section}.{key}", parameter.annotation, _for_worker(options[key], 0))
    return Component(section, name, cls, options, frozenset(path_keys), defaults, source)


def _import_file(path: Path) -> ModuleType:
    """The module's name follows from the file's path and content, so that an edited file is imported anew."""
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]
    name = f"{path.stem.replace('.', '_')}_{digest}"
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


def _import(section: str, place: str, base: Path) -> tuple[ModuleType, Path | None]:
    """The module, and its file if `place` names one."""
    source = absolute(Path(place), base) if place.endswith(".py") else None
    if source and not source.is_file():
        raise InputError(f"{section}: the file {source} does not exist")
    with user_code(f"importing {place}"):
        return _import_file(source) if source else _import_module(section, place, base), source


def _find_own_model(model: str, task: tuple[str, type[T], Path | None], base: Path) -> tuple[str, type[T], Path | None]:
    """As `find_class`, for what that has found of a built-in task."""
    task_name, task_class, _ = task
    place, _, function = model.rpartition(":")
    module, source = _import("task.model", place, base)
    makers = {key: value for key, value in vars(module).items() if inspect.isfunction(value) or inspect.isclass(value)}
    if function not in makers:
        raise InputError(
            f"task.model: {place} has no function or class named '{function}'. {suggest(function, makers)}"
        )
    cls = with_own_model(task_class, makers[function], f"{function}@{task_name}", module.__name__)
    return f"{source or place}:{cls.__name__}", cls, source


def find_class(
    section: str, name: str, kind: type[T], built_in: Mapping[str, str], base: Path
) -> tuple[str, type[T], Path | None]:
    """The name in its usual form, the class, and the file that it is in if the name gave one."""
    model, task = split_name(name)
    if model:
        return _find_own_model(model, find_class(section, task, kind, built_in, base), base)
    if ":" not in name and name.lower() not in built_in:
        hint = f"Write {name}:ClassName." if name.endswith(".py") else suggest(name, built_in)
        raise InputError(f"unknown {section} '{name}'. {hint} Your own is named as file.py:Class.")
    name = name if ":" in name else name.lower()
    place, _, class_name = built_in.get(name, name).rpartition(":")
    module, source = _import(section, place, base)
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
    if source:
        name = f"{source}:{class_name}"
    return name, classes[class_name], source
