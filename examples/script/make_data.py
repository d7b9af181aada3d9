"""Writes scikit-learn's digits into a folder, as the files of four clients and a test file."""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

folder = Path(sys.argv[1])
(folder / "clients").mkdir(parents=True, exist_ok=True)
table = np.column_stack(load_digits(return_X_y=True))
for number, name in enumerate(["clients/north", "clients/east", "clients/south", "clients/west", "test"]):
    np.savetxt(folder / f"{name}.csv", table[number::5], fmt="%d", delimiter=",")
