"""Install torch and torchvision from the index in the first argument, but keep those that the base image has.

The second argument is a file for pip's constraints, which keep later installs from replacing them.
"""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

OLDEST = {"torch": (2, 11), "torchvision": (0, 26)}


def installed() -> dict[str, str]:
    names = {package.name for package in metadata.distributions()}
    return {name: metadata.version(name) for name in OLDEST if name in names}


def pin(versions: dict[str, str], constraints: Path) -> None:
    constraints.write_text("".join(f"{name}=={version}\n" for name, version in versions.items()))


def oldest(name: str) -> str:
    return ".".join(map(str, OLDEST[name]))


def main(index: str, constraints: Path) -> None:
    kept = installed()
    for name, version in kept.items():
        # pip would take NVIDIA's 2.11.0a0 for older than 2.11, so only the first two numbers count.
        if tuple(map(int, version.split(".")[:2])) < OLDEST[name]:
            sys.exit(f"BASE has {name} {version}, and fedloom needs {oldest(name)} or later. Choose a newer base.")
    missing = [f"{name}>={oldest(name)}" for name in OLDEST if name not in kept]
    if missing:
        pin(kept, constraints)
        pip = [sys.executable, "-m", "pip", "install", "--index-url", index, "--constraint", str(constraints)]
        if subprocess.run([*pip, *missing], check=False).returncode:
            sys.exit(f"cannot install {' and '.join(missing)} from {index}. Choose another TORCH_INDEX or BASE.")
    pin({name: metadata.version(name) for name in OLDEST}, constraints)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
