"""How a command starts and exits."""

import subprocess
import sys

import fedloom

#: Python flushes this file only if it collects the class, which is one of the frozen objects.
HELD_BY_TORCH = """
import torch

log = open("unclosed", "w")
log.write("the last words")
torch.optim.lr_scheduler.StepLR.patch = lambda self: log
"""
PROGRAM = """
import gc
from fedloom.system.start import import_torch

import_torch()
assert gc.isenabled() and gc.get_freeze_count()
__import__("own")
"""


def test_a_file_that_the_users_code_leaves_open_is_flushed_at_the_exit(tmp_path):
    (tmp_path / "own.py").write_text(HELD_BY_TORCH)
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "unclosed").read_text() == "the last words"


def test_a_sites_job_starts_without_torchs_compiler():
    program = "import sys, fedloom.launch.site_job, fedloom.launch.federation; print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_scoring_a_long_table_imports_neither_pandas_nor_sympy(tmp_path):
    """pyarrow and torch import them on the side. Gaps, spaces and a doubtful number take every way to read a column."""
    (tmp_path / "table.csv").write_text("a,b,c,y\n" + "0.5, NA,u,0\n1.234,3,v,1\n" * 10_000)
    task = {"data": tmp_path / "table.csv", "target": "y", "features": ["a", "b", "c"], "categories": {"c": ["u", "v"]}}
    job = {"task": {"name": "csv", **task}, "rounds": 1, "client": {"steps": 1}, "cluster": {"workers": 0}}
    fedloom.run(job | {"out": tmp_path / "run"})
    command = [sys.executable, "-X", "importtime", "-m", "fedloom", "predict", "run", "table.csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pyarrow.compute" in imported
    assert imported.isdisjoint(["pandas", "sympy"])
