import json

import pytest

from fedloom.errors import InputError
from fedloom.tasks.shakespeare import Shakespeare


def clients(tmp_path, **roles):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/0.json").write_text(json.dumps({"user_data": roles}))
    return Shakespeare(tmp_path).clients()


def test_characters_have_fixed_codes(tmp_path):
    x, y = clients(tmp_path, a={"x": ["A ~\n", "e\u0301\xa0!🙂"], "y": ["a", "é"]})["a"].tensors
    assert (x.tolist(), y.tolist()) == ([[33, 0, 94, 95], [95, 0, 1, 95]], [65, 95])


@pytest.mark.parametrize(
    ("role", "message"),
    [
        ({"x": ["ab", "abc"], "y": ["c", "d"]}, "example 2 of 'x'"),
        ({"x": ["ab"], "y": ["cd"]}, "example 1 of 'y' must be one character"),
        ({"x": ["abc"], "y": ["d"]}, r"shape \(3,\), and earlier ones \(2,\)"),
    ],
)
def test_bad_examples(tmp_path, role, message):
    with pytest.raises(InputError, match=f"user 'b': .*{message}"):
        clients(tmp_path, a={"x": ["ab"], "y": ["c"]}, b=role)


def test_the_published_files_with_their_wrong_counts(real_data):
    task = Shakespeare(real_data / "shakespeare-as-published", hidden=8)
    assert [sum(map(len, part.values())) for part in (task.clients(), task.test_data())] == [41_990, 3_881]
    x, _ = next(iter(task.clients().values()))[:3]
    assert (x.shape, task.model()(x).shape) == ((3, 80), (3, 96))
