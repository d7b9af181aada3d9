"""The checksum of a task that a script or a notebook defines."""

import pytest

from fedloom.config.code import _method_texts

SCRIPT = """
import fedloom
from torch import nn

def width(factor=2):
    return 4 * factor

class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 1

class Mine(fedloom.Task):
    smoothing = 0.0

    def model(self):
        return Net(width(), 2)

def unrelated():
    return 7
"""


def texts(script):
    names = {"__name__": "notebook"}
    exec(script, names)
    return _method_texts(names["Mine"])


@pytest.mark.parametrize(("old", "new"), [("* 1", "* 50"), ("0.0", "0.9"), ("factor=2", "factor=3"), ("4 *", "5 *")])
def test_an_edit_of_anything_that_the_task_uses_counts(old, new):
    assert texts(SCRIPT.replace(old, new)) != texts(SCRIPT)


def test_other_edits_do_not():
    assert texts("# a comment\n" + SCRIPT.replace("7", "8")) == texts(SCRIPT)
