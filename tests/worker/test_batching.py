from fedloom.config.job import Job
from fedloom.worker.trainers.batch_plan import BatchPlan


def batches(round=1, position=0, **client):
    plan = BatchPlan(Job(task="x", rounds=1, client={"batch_size": 4, **client}), round, "c", 10, position)
    return [indices.tolist() for indices, _ in plan.draws()], plan


def test_an_epoch_uses_each_example_once_in_a_new_order():
    drawn, _ = batches(epochs=2)
    first, second = sum(drawn[:3], []), sum(drawn[3:], [])  # noqa: RUF017
    assert [len(batch) for batch in drawn] == [4, 4, 2, 4, 4, 2]
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert batches(round=2, epochs=2)[0] != drawn


def test_with_steps_a_client_goes_on_where_it_stopped():
    early, plan = batches(round=1, steps=2)
    late, _ = batches(round=9, steps=5, position=plan.end)
    assert early + late == batches(steps=7)[0]
    assert sorted(early[0] + early[1] + late[0]) == list(range(10))


def test_accumulated_steps_end_with_the_pass():
    assert batches(epochs=2, accumulate=2)[1].steps == [2, 1, 2, 1]
    assert batches(steps=3, accumulate=2, position=2)[1].steps == [1, 2, 1]
