"""From a job file or a sweep file, and lists of values, to a sweep's points. Imports no torch."""

import hashlib
import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedloom.config import yamlfile
from fedloom.config.jobfile import EXCLUDES, JobFile, absolute, load_job, parse_overrides
from fedloom.config.table import TableSettings, table_settings
from fedloom.errors import InputError, suggest

MAX_POINTS = 10_000
VARIANT = "variant"
_OWN_KEYS = ("job", "grid", "variants", "table")
_MAX_NAME = 120
#: A quoted value, a bracket or a comma. A quote opens only where a value begins, so `it's` is plain text.
_TOKEN = re.compile(r"""(?:^|(?<=[,\[{:]))\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')|[,\[\]{}]""")


@dataclass(frozen=True)
class Choices:
    """The values of one key."""

    values: list[Any]
    #: Whether the key is part of a point's name and has a column, as it may with a single value.
    swept: bool = False
    #: The folder that its relative paths start from, unless that is the current one.
    origin: Path | None = None


#: The keys that one source sets: a sweep file's top, a variant, or the command line.
Layer = dict[str, Choices]


@dataclass(frozen=True)
class Point:
    folder: Path
    #: The values of the swept keys, and the variant's name.
    values: dict[str, Any]
    job: Path | Mapping[str, Any] = field(repr=False)
    overrides: dict[str, Any]
    origins: dict[str, Path]

    def load(self, more: Mapping[str, Any] = {}) -> JobFile:
        return load_job(self.job, {**self.overrides, "out": str(self.folder), **more}, self.origins)


@dataclass(frozen=True)
class SweepPlan:
    folder: Path
    points: list[Point]
    table: TableSettings


def split_values(text: str) -> list[str]:
    """Cut at the commas that lie outside brackets and quotes."""
    depth = 0
    cuts = [-1]
    for token in _TOKEN.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth = max(0, depth - 1)
        elif token[0] == "," and not depth:
            cuts.append(token.start())
    return [text[start + 1 : end] for start, end in itertools.pairwise([*cuts, len(text)])]


def command_line_layer(overrides: Iterable[str]) -> Layer:
    layer: Layer = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        pieces = split_values(text)
        if len(pieces) > 1 and not all(map(str.strip, pieces)):
            raise InputError(f"'{override:.80}' has an empty value. Write no space or second comma after a comma.")
        if len(pieces) > MAX_POINTS:
            raise InputError(f"{key:.80} has over {MAX_POINTS:,} values, the most points that a sweep may have")
        values = [parse_overrides([f"{key}{equals}{piece}"])[key] for piece in pieces]
        layer.pop(key, None)
        layer[key] = Choices(values, len(values) > 1)
    return layer


def make_layer(fixed: Any, grid: Any, place: str, origin: Path | None = None) -> Layer:
    """`fixed` has a value for each key, and `grid` a list."""
    if grid is None:
        grid = {}
    if not isinstance(grid, Mapping):
        raise InputError(f"{place}grid should hold keys with lists of values, as in {{seed: [0, 1]}}")
    for key in (*fixed, *grid):
        if not (isinstance(key, str) and all(key.split(".")) and key.count(".") < yamlfile.MAX_DEPTH):
            raise InputError(f"{place}{key!r:.80} is not a job's key, such as client.optimizer.lr")
    for key, values in grid.items():
        if not (isinstance(values, list | tuple | range) and 0 < len(values) <= MAX_POINTS):
            raise InputError(
                f"{place}grid: {key:.80} needs a list of 1 to {MAX_POINTS:,} values, not {values!r:.80}. "
                "Name a key inside a section with dots, as in client.optimizer.lr: [0.1, 0.2]"
            )
        if key in fixed:
            raise InputError(f"{place}{key:.80} is given both in the grid and beside it. Keep one.")
    layer = {key: Choices([value], False, origin) for key, value in fixed.items()}
    return layer | {key: Choices(list(values), True, origin) for key, values in grid.items()}


def _stack(*layers: Layer) -> Layer:
    """Lay the layers over each other. A key replaces what earlier layers have at that key or below it."""
    stacked: Layer = {}
    for layer in layers:
        own: Layer = {}
        # Within a layer, a section goes before its keys, so that both hold.
        for key in sorted(layer, key=lambda key: sum(key.startswith(f"{other}.") for other in layer)):
            choices = layer[key]
            if key in stacked and stacked[key].swept:
                choices = replace(choices, swept=True)
            own[key] = choices
            if key in EXCLUDES and None not in choices.values:
                stacked.pop(f"client.{EXCLUDES[key]}", None)
            stacked = {old: kept for old, kept in stacked.items() if not f"{old}.".startswith(f"{key}.")}
        stacked |= own
    return stacked


def is_sweep_file(data: Any) -> bool:
    return isinstance(data, Mapping) and any(key in data for key in _OWN_KEYS)


def _variants(given: Any, folder: Path) -> dict[str, Layer]:
    if not (given and isinstance(given, Mapping)):
        raise InputError("variants should hold a name for each variant, with its keys below it")
    variants = {}
    for name, keys in given.items():
        if keys is None:
            keys = {}
        if not (isinstance(keys, Mapping) and str(name).strip()):
            raise InputError(f"variants: {name!r:.80} should be a name with keys below it, as in A: {{rounds: 5}}")
        fixed = {key: value for key, value in keys.items() if key != "grid"}
        layer = make_layer(fixed, keys.get("grid"), f"variants: {name!s:.80}: ", folder)
        variants[str(name)] = layer
        if "out" in layer:
            raise InputError(f"variants: {name!s:.80}: a sweep names its points' folders. Move out to the top.")
    return variants


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _folder_name(values: Mapping[str, Any]) -> str:
    """The name depends on the point alone, so that a sweep which has grown finds its earlier runs."""
    keys = sorted(values, key=lambda key: (key != VARIANT, key == "seed", key))  # the variant first, the seed last
    name = "_".join(("" if key == VARIANT else f"{key}=") + value_text(values[key]) for key in keys) or "run"
    plain = re.sub(r"[^\w.=+-]+", "-", name, flags=re.ASCII).strip("-.")[:_MAX_NAME]
    looks_like_a_file = "." in name and "=" not in name  # it could then be one of the sweep's own files
    if plain == name and not looks_like_a_file:
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{plain}-{digest}".lstrip("-")


def _points(job: Path | Mapping[str, Any], out: Path, variant: str | None, layer: Layer) -> Iterator[Point]:
    origins = {key: choices.origin for key, choices in layer.items() if choices.origin}
    keys = sorted(layer, key=lambda key: key == "seed")  # a setting's seeds run one after another
    for values in itertools.product(*(layer[key].values for key in keys)):
        chosen = dict(zip(keys, values, strict=True))
        swept = {key: value for key, value in chosen.items() if layer[key].swept}
        if variant is not None:
            swept = {VARIANT: variant} | swept
        yield Point(out / _folder_name(swept), swept, job, chosen, origins)


def _out(choices: Choices) -> Path:
    if len(choices.values) > 1 or not isinstance(choices.values[0], str | Path | int | float):
        raise InputError("out must be one folder, which will hold all the points. Put a name with a comma in quotes.")
    return absolute(Path(str(choices.values[0])), choices.origin or Path.cwd())


def load_plan(source: str | os.PathLike[str] | Mapping[str, Any], last: Layer) -> SweepPlan:
    """`last` is the command line's layer, which goes over all that a sweep file says."""
    job: Path | Mapping[str, Any]
    if isinstance(source, Mapping):
        job = source
        data: Any = source
        folder = Path.cwd()
        name = "sweep"
    else:
        job = Path(source).absolute()
        data = yamlfile.read(Path(source))
        folder = job.parent
        name = job.stem
    if not isinstance(data, Mapping):
        raise InputError(f"{source} is neither a job nor a sweep: it needs the key 'task' or 'job'")
    first: Layer = {"out": Choices([data.get("out", f"runs/{name}")], origin=folder)}
    variants: dict[Any, Layer] = {None: {}}
    if is_sweep_file(data):
        if not isinstance(data.get("job", ""), str | Path):
            raise InputError("job should be the path of a job file. To have none, write the job's keys at the top.")
        job = absolute(Path(data["job"]), folder) if "job" in data else {}
        first |= make_layer({key: data[key] for key in data if key not in _OWN_KEYS}, data.get("grid"), "", folder)
        if "variants" in data:
            variants = _variants(data["variants"], folder)

    last = dict(last)
    if VARIANT in last:
        wanted = [str(value) for value in last.pop(VARIANT).values]
        if unknown := [name for name in wanted if name not in variants]:
            raise InputError(f"there is no variant '{unknown[0]:.80}'. {suggest(unknown[0], filter(None, variants))}")
        variants = {name: variants[name] for name in wanted}
    shared = first.pop("out")
    out = _out(last.pop("out", shared))
    layers = {name: _stack(first, own, last) for name, own in variants.items()}
    if sum(math.prod(len(choices.values) for choices in layer.values()) for layer in layers.values()) > MAX_POINTS:
        raise InputError(f"the sweep has over {MAX_POINTS:,} points. Split it, or try fewer values.")
    points = [point for name, layer in layers.items() for point in _points(job, out, name, layer)]
    twice, count = Counter(point.folder.name.lower() for point in points).most_common(1)[0]
    if count > 1:
        raise InputError(f"the point {twice} is there {count} times. List each value once.")
    return SweepPlan(out, points, table_settings(data.get("table")))
