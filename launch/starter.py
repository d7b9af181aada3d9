"""`fedloom init`: a task and a job to start from, and the job's JSON Schema for completion in editors."""

import json
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from fedloom import algorithms, analyses, tasks
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.report import trackers

Schema = dict[str, Any]


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _named(general: Schema, built_in: dict[str, str]) -> Schema:
    """`general`, with the built-in names offered for completion."""
    return general | {"properties": {"name": general["properties"]["name"] | {"examples": sorted(built_in)}}}


def _with_short_forms(section: Schema) -> Schema:
    """A section may be its name alone, or a heading whose keys are all commented out."""
    keys = {key: value for key, value in section.items() if key not in ("title", "description")}
    forms = [keys]
    if name := keys["properties"].get("name"):
        forms.append({key: value for key, value in name.items() if key != "default"})
    if not keys.get("required"):
        forms.append({"type": "null"})
    return {"anyOf": forms}


def job_schema() -> Schema:
    schema = Job.model_json_schema(schema_generator=_Untitled)
    sections = schema["$defs"]
    keys = schema["properties"]
    general = sections.pop("Named")
    for name, package in (("Task", tasks), ("Algorithm", algorithms), ("Analysis", analyses), ("Tracker", trackers)):
        sections[name] = _named(general, package.BUILT_IN)
    keys["analysis"]["anyOf"][0]["$ref"] = "#/$defs/Analysis"
    keys["task"]["$ref"] = "#/$defs/Task"
    keys["algorithm"]["$ref"] = "#/$defs/Algorithm"
    tracker = {"$ref": "#/$defs/Tracker"}
    log = sections["LogSettings"]["properties"]
    forms = [tracker, {"type": "array", "items": tracker}, {"type": "null"}]
    log["trackers"] = {"description": log["trackers"]["description"], "anyOf": forms}
    keys["clients_per_round"]["anyOf"] = [
        {"type": "integer", "minimum": 1},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    ]
    local = sections["ClientSettings"]["properties"]["local"]
    local["anyOf"] = [{"type": local.pop("type"), "items": local.pop("items")}, {"type": "string"}]
    keys["fork"]["anyOf"].append({"type": "string", "pattern": "@[0-9]+$"})
    del keys["out"]["default"]  # it depends on the job file's name
    schema["$defs"] = {name: _with_short_forms(section) for name, section in sections.items()}
    return {"$schema": GenerateJsonSchema.schema_dialect, **schema, "title": "A fedloom job"}


def job_schema_text() -> str:
    return json.dumps(job_schema(), indent=1) + "\n"


def write_starter(folder: Path, template: str) -> str:
    """Write a template's files without replacing the user's own, and give what to tell the user."""
    source = files("fedloom.launch") / "templates" / template
    contents = {folder / name: (source / name).read_text(encoding="utf-8") for name in ("task.py", "job.yaml")}
    if taken := [path for path in contents if path.exists() or path.is_symlink()]:
        raise InputError(f"{taken[0]} exists. Move it away, or name a new folder: fedloom init DIR")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in (contents | {folder / "job.schema.json": job_schema_text()}).items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Name another folder.") from None
    job = shlex.quote(str(folder / "job.yaml"))
    run = shlex.quote(str(folder / "runs" / template))
    return (
        f"Wrote {folder / 'task.py'}, {folder / 'job.yaml'} and a schema for your editor. Next:\n"
        f"  fedloom run {job}\n  fedloom report {run}"
    )
