"""`fedloom init`: a task and a job to start from."""

import shlex
from importlib.resources import files
from pathlib import Path

from fedloom.errors import InputError
from fedloom.launch.schema import job_schema_text


def write_starter(folder: Path, template: str) -> str:
    """Gives what to tell the user. Replaces none of their files."""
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
    job, run = shlex.quote(str(folder / "job.yaml")), shlex.quote(str(folder / "runs" / template))
    return (
        f"Wrote {folder / 'task.py'}, {folder / 'job.yaml'} and a schema for your editor. Next:\n"
        f"  fedloom run {job}\n  fedloom report {run}"
    )
