import pytest

from fedloom.master.round_metrics import breakdown

PARTS = {"download": 1.0, "training": 6.0, "upload": 1.0, "aggregation": 0.5, "evaluation": 1.5}


@pytest.mark.parametrize(("seconds", "times"), [(12, [1, 6, 1, 0.5, 1.5, 2]), (6, [0.5, 3, 0.5, 0.5, 1.5, 0])])
def test_the_parts_of_a_round_add_up_to_it_even_if_workers_began_early(seconds, times):
    assert list(breakdown(PARTS, seconds)["time"].values()) == times
