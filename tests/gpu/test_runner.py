import os
import re
import subprocess
import sys

from support.pages import ROOT, commands_on


def test_the_command_of_the_docs_selects_the_gpu_tests():
    (command,) = commands_on("performance.md#what-has-run-on-which-hardware")
    variables = {"PYTHON": sys.executable, "PYTEST_ADDOPTS": "--collect-only -q tests/model/test_tensors.py"}
    done = subprocess.run(command.split(), cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"::(\w+)", done.stdout) == ["test_a_batch_moves_to_the_gpu_without_waiting_for_it"]
