import subprocess
import sys

import pytest
import torch
from sklearn.datasets import load_digits

from fedloom import InputError
from fedloom.tasks import digits


@pytest.mark.parametrize("file", [digits._FILE, "moved.csv.gz"])
def test_the_digits_are_scikit_learns_wherever_it_keeps_them(file, monkeypatch):
    monkeypatch.setattr(digits, "_FILE", file)
    pixels, labels = load_digits(return_X_y=True)
    images, targets = digits.Digits().test_data().tensors
    assert torch.equal(images.flatten(1) * 16, torch.tensor(pixels[::5], dtype=torch.float32))
    assert targets.dtype == torch.int64
    assert targets.tolist() == labels[::5].tolist()


def test_without_scikit_learn_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(InputError, match="'examples' extra"):
        digits.Digits().test_data()


def test_the_demo_imports_no_large_library_that_it_does_not_need(tmp_path):
    program = """
import sys, fedloom
fedloom.run({"task": "digits", "rounds": 1, "out": sys.argv[1], "cluster": {"workers": 0}})
print(sorted({"sklearn", "scipy", "pandas", "pyarrow", "torchvision", "sympy", "torch._dynamo"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "run"], text=True) == "[]\n"
