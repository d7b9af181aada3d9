"""Whether two commits give the same bits, and whether the newer one resumes the older one's runs.

    python benchmarks/compare_commits.py OLD NEW [--only JOB...] [--keep FOLDER]

OLD and NEW are git commits, or `.` for the working tree. Both use this environment's dependencies. Each job of
tiny_jobs.py runs whole in OLD, whole in NEW, and half in OLD with the rest in NEW. The last two must match the first:
the model files byte for byte, and the metrics and the summary in the keys that both have, except for timings.

Needs the `dev` extra. Exits with 1 on a difference or a failed run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODELS = ("model.safetensors", "best.safetensors")
#: What depends on the clock. `bytes_down` does too, since it counts the workers that happened to get work.
TIMINGS = {"seconds", "time", "memory", "bytes_down"}


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def install(commit, target):
    source = target.with_suffix(".source")
    source.mkdir()
    if commit == ".":
        names = git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split(b"\0")
        for name in map(os.fsdecode, names):
            if (ROOT / name).is_file():
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, source / name)
    else:
        subprocess.run(["tar", "-x", "-C", source], input=git("archive", commit), check=True)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--root-user-action=ignore"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", target, source], check=True)


def run_jobs(copy, passes, only):
    """One process runs every job, since importing torch takes longer than they do."""
    folder, log = copy.parent, copy.with_suffix(".log")
    paths = {"PYTHONPATH": copy, "COMPARED_COPY": copy, "FEDLOOM_CACHE": copy.with_suffix(".cache")}
    command = [sys.executable, ROOT / "benchmarks" / "tiny_jobs.py", "inputs", *passes]
    with log.open("w") as output:
        finished = subprocess.run(
            command + (["--only", *only] if only else []),
            cwd=folder,
            env=os.environ | paths,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    if finished.returncode:
        sys.exit(f"{log.read_text()[-3000:]}\nThe jobs of the {copy.name} commit exited with {finished.returncode}.")


def unequal(old, new, where, missing):
    """Where two JSON values differ. Keys that `new` has lost are added to `missing`."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing.update(old.keys() - new.keys())
        for key in sorted(old.keys() & new.keys() - TIMINGS):
            yield from unequal(old[key], new[key], f"{where} {key}", missing)
    elif old != new:
        yield f"{where}: {old!r} became {new!r}"


def differences(old, new, missing):
    if errors := [path for path in (old.with_suffix(".error"), new.with_suffix(".error")) if path.exists()]:
        yield f"failed in {errors[0].parent.name}:\n{errors[0].read_text()}"
        return
    for name in MODELS:
        if not (new / name).exists():
            yield f"{name} is missing"
        elif (old / name).read_bytes() != (new / name).read_bytes():
            yield f"{name} differs"
    lines = [list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines())) for run in (old, new)]
    if len(lines[0]) != len(lines[1]):
        yield f"{len(lines[0])} lines of metrics became {len(lines[1])}"
    for before, after in zip(*lines, strict=False):
        yield from unequal(before, after, f"round {before['round']}", missing)
    yield from unequal(*(json.loads((run / "summary.json").read_text()) for run in (old, new)), "summary", missing)


def compare(old, new, folder, only):
    """Print a line for each run of NEW, and count those that differ."""
    install(old, folder / "old")
    install(new, folder / "new")
    print(f"Running {old}", flush=True)
    run_jobs(folder / "old", ["whole=old-runs", "stop=resumed-runs"], only)
    print(f"Running {new}", flush=True)
    run_jobs(folder / "new", ["whole=new-runs", "resume=resumed-runs"], only)
    failures, missing = 0, set()
    for name in sorted({path.stem for path in (folder / "old-runs").iterdir()}):
        for kind in ("new", "resumed"):
            found = list(differences(folder / "old-runs" / name, folder / f"{kind}-runs" / name, missing))
            print(f"{name:24}{kind:9}{'DIFFERS' if found else 'same'}", *found[:4], sep="\n    ")
            failures += bool(found)
    if missing:
        print(f"Not compared, since {new} lacks them in places: {', '.join(sorted(missing))}")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("--only", nargs="+", metavar="JOB", help="run only these jobs")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder in which to leave the runs and logs")
    arguments = parser.parse_args()
    if arguments.keep:
        arguments.keep.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        failures = compare(arguments.old, arguments.new, Path(arguments.keep or temporary).resolve(), arguments.only)
    print(f"{failures} runs differ." if failures else "All runs are the same.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
