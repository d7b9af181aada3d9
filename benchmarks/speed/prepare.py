"""What is made once, before anything is timed: the peers' environments, and the data as ready tensors."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fedloom.datasets.idx import read_idx

HERE = Path(__file__).resolve().parent
WORK = HERE / ".work"
FASHION = WORK / "fashion"
PINS = {
    "pfl": "pfl==0.6.0",
    "flower": "flwr[simulation]==1.42.0",
    "nvflare": "nvflare==2.9.0",
    "jax": "jax==0.10.2",
    "plot": "matplotlib>=3.8",
}
_MEAN, _DEVIATION = 0.2860, 0.3530  # of Fashion-MNIST's training pixels


def python_of(environment: str | None) -> Path:
    return WORK / environment / "bin" / "python" if environment else Path(sys.executable)


def install(environment: str) -> None:
    """An environment with its own dependencies, and behind them this one's, so that all run the same torch."""
    folder, pin = WORK / environment, PINS[environment]
    stamp = folder / "installed"
    if stamp.exists() and stamp.read_text() == pin:
        return
    print(f"installing {pin}", flush=True)
    venv.create(folder, clear=True, symlinks=True)
    subprocess.run([sys.executable, "-m", "pip", "--python", python_of(environment), "install", "-q", pin], check=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    Path(packages, "torch.pth").write_text(f"{Path(find_spec('torch').origin).parents[1]}\n")
    stamp.write_text(pin)


def unpack_fashion(source: Path) -> None:
    if FASHION.exists():
        return
    partial = FASHION.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    for part, prefix in (("train", "train"), ("test", "t10k")):
        images, labels = source / f"{prefix}-images-idx3-ubyte.gz", source / f"{prefix}-labels-idx1-ubyte.gz"
        if not (images.exists() and labels.exists()):
            sys.exit(f"{source} lacks Fashion-MNIST. Install Debian's dataset-fashion-mnist, or pass --data FOLDER.")
        pixels = np.divide(read_idx(images, 3)[:, None], 255, dtype=np.float32, order="C")
        np.save(partial / f"{part}-x.npy", (pixels - _MEAN) / _DEVIATION)
        np.save(partial / f"{part}-y.npy", read_idx(labels, 1).astype(np.int64))
    partial.rename(FASHION)
