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
class Axis:
    """The values of one key."""

    values: list[Any]
    #: Whether the key is part of a point's name and has a column, as it may with a single value.
    swept: bool = False
    #: The folder that its relative paths start from, unless that is the current one.
    origin: Path | None = None


Layer = dict[str, Axis]


@dataclass(frozen=True)
class Point:
    folder: Path
    #: Of the swept keys, and the variant.
    values: dict[str, Any]
    job: Path | Mapping[str, Any] = field(repr=False)
    overrides: dict[str, Any]
    origins: dict[str, Path]

    def load(self, more: Mapping[str, Any] = {}) -> JobFile:
        return load_job(self.job, {**self.overrides, "out": str(self.folder), **more}, self.origins)


@dataclass(frozen=True)
class Plan:
    folder: Path
    points: list[Point]
    table: TableSettings


def split_values(text: str) -> list[str]:
    """Cut at the commas that lie outside brackets and quotes."""
    depth, cuts = 0, [-1]
    for token in _TOKEN.finditer(text):
        depth = max(0, depth + (token[0] in ("[", "{")) - (token[0] in ("]", "}")))
        if token[0] == "," and not depth:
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
        layer[key] = Axis(values, len(values) > 1)
    return layer


def make_layer(fixed: Any, grid: Any, place: str, origin: Path | None = None) -> Layer:
    """`fixed` has a value for each key, and `grid` a list."""
    if not isinstance(grid := {} if grid is None else grid, Mapping):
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
    layer = {key: Axis([value], False, origin) for key, value in fixed.items()}
    return layer | {key: Axis(list(values), True, origin) for key, values in grid.items()}


def _stack(*layers: Layer) -> Layer:
    """A key takes the place of those that earlier layers have at it or below it."""
    stacked: Layer = {}
    for layer in layers:
        own: Layer = {}
        # Within a layer, a section goes before its keys, so that both hold.
        for key in sorted(layer, key=lambda key: sum(key.startswith(f"{other}.") for other in layer)):
            axis = own[key] = replace(layer[key], swept=layer[key].swept or (key in stacked and stacked[key].swept))
            rival = f"client.{EXCLUDES[key]}" if key in EXCLUDES and None not in axis.values else None
            stacked = {
                old: kept for old, kept in stacked.items() if old != rival and not f"{old}.".startswith(f"{key}.")
            }
        stacked |= own
    return stacked


def is_sweep_file(data: Any) -> bool:
    return isinstance(data, Mapping) and any(key in data for key in _OWN_KEYS)


def _variants(given: Any, folder: Path) -> dict[str, Layer]:
    if not (given and isinstance(given, Mapping)):
        raise InputError("variants should hold a name for each variant, with its keys below it")
    variants = {}
    for name, keys in given.items():
        if not (isinstance(keys := {} if keys is None else keys, Mapping) and str(name).strip()):
            raise InputError(f"variants: {name!r:.80} should be a name with keys below it, as in A: {{rounds: 5}}")
        fixed = {key: value for key, value in keys.items() if key != "grid"}
        variants[str(name)] = layer = make_layer(fixed, keys.get("grid"), f"variants: {name!s:.80}: ", folder)
        if "out" in layer:
            raise InputError(f"variants: {name!s:.80}: a sweep names its points' folders. Move out to the top.")
    return variants


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _folder_name(values: Mapping[str, Any]) -> str:
    """It depends on the point alone, so that a sweep which has grown finds its earlier runs."""
    keys = sorted(values, key=lambda key: (key != VARIANT, key == "seed", key))
    name = "_".join(("" if key == VARIANT else f"{key}=") + value_text(values[key]) for key in keys) or "run"
    plain = re.sub(r"[^\w.=+-]+", "-", name, flags=re.ASCII).strip("-.")[:_MAX_NAME]
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    # With a dot and nothing else, it could be one of the sweep's own files.
    return name if plain == name and ("=" in name or "." not in name) else f"{plain}-{digest}".lstrip("-")


def _points(job: Path | Mapping[str, Any], out: Path, variant: str | None, layer: Layer) -> Iterator[Point]:
    origins = {key: axis.origin for key, axis in layer.items() if axis.origin}
    keys = sorted(layer, key="seed".__eq__)  # a setting's seeds run one after another
    for values in itertools.product(*(layer[key].values for key in keys)):
        chosen = dict(zip(keys, values, strict=True))
        swept = ({} if variant is None else {VARIANT: variant}) | {k: v for k, v in chosen.items() if layer[k].swept}
        yield Point(out / _folder_name(swept), swept, job, chosen, origins)


def _out(axis: Axis) -> Path:
    if len(axis.values) > 1 or not isinstance(axis.values[0], str | Path | int | float):
        raise InputError("out must be one folder, which will hold all the points. Put a name with a comma in quotes.")
    return absolute(Path(str(axis.values[0])), axis.origin or Path.cwd())


def load_plan(source: str | os.PathLike[str] | Mapping[str, Any], last: Layer) -> Plan:
    """`last` is the command line's layer, which goes over all that a sweep file says."""
    job: Path | Mapping[str, Any] = source if isinstance(source, Mapping) else Path(source).absolute()
    data = yamlfile.read(Path(source)) if not isinstance(source, Mapping) else source
    folder, name = (job.parent, job.stem) if isinstance(job, Path) else (Path.cwd(), "sweep")
    if not isinstance(data, Mapping):
        raise InputError(f"{source} is neither a job nor a sweep: it needs the key 'task' or 'job'")
    first: Layer = {"out": Axis([data.get("out", f"runs/{name}")], origin=folder)}
    variants: dict[Any, Layer] = {None: {}}
    if is_sweep_file(data):
        if not isinstance(data.get("job", ""), str | Path):
            raise InputError("job should be the path of a job file. To have none, write the job's keys at the top.")
        job = absolute(Path(data["job"]), folder) if "job" in data else {}
        first |= make_layer({key: data[key] for key in data if key not in _OWN_KEYS}, data.get("grid"), "", folder)
        variants = _variants(data["variants"], folder) if "variants" in data else variants

    last = dict(last)
    if VARIANT in last:
        wanted = [str(value) for value in last.pop(VARIANT).values]
        if unknown := [name for name in wanted if name not in variants]:
            raise InputError(f"there is no variant '{unknown[0]:.80}'. {suggest(unknown[0], filter(None, variants))}")
        variants = {name: variants[name] for name in wanted}
    shared = first.pop("out")
    out = _out(last.pop("out", shared))
    layers = {name: _stack(first, own, last) for name, own in variants.items()}
    if sum(math.prod(len(axis.values) for axis in layer.values()) for layer in layers.values()) > MAX_POINTS:
        raise InputError(f"the sweep has over {MAX_POINTS:,} points. Split it, or try fewer values.")
    points = [point for name, layer in layers.items() for point in _points(job, out, name, layer)]
    twice, count = Counter(point.folder.name.lower() for point in points).most_common(1)[0]
    if count > 1:
        raise InputError(f"the point {twice} is there {count} times. List each value once.")
    return Plan(out, points, table_settings(data.get("table")))
