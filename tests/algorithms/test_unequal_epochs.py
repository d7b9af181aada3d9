import pytest

import fedloom
from support.jobs import PLAIN
from support.reference import assert_weights, gradient, mean, setting

SIZES = [5, 9, 3, 12, 7, 7, 7, 4, 10, 11]


class Counting(fedloom.Algorithm):
    def update(self, server, updates):
        server.log["steps"] = {client.id: client.steps for client in updates.clients}
        super().update(server, updates)


@pytest.mark.parametrize("lockstep", [False, True])
def test_each_client_keeps_its_own_number_of_epochs(train, lockstep):
    client = {"min_epochs": 2, "epochs": 4, "lockstep": lockstep}
    run = train(PLAIN, task={"sizes": SIZES}, algorithm=Counting, client=client, eval={"finetune": {"steps": 1}})
    epochs = run.history[1]["steps"]
    assert set(epochs.values()) == {2, 3, 4} and run.history[2]["steps"] == epochs

    model, x, clients = setting(sizes=SIZES)
    for _ in range(2):
        trained = dict.fromkeys(clients, x)
        for id, data in clients.items():
            for _ in range(epochs[id]):
                trained[id] = trained[id] - 0.1 * gradient(model, trained[id], data)
        x = mean(list(trained.values()), SIZES)
    assert_weights(run, x)


def test_min_epochs_needs_epochs_above_it(train):
    with pytest.raises(fedloom.InputError, match="give epochs of at least that"):
        train(PLAIN, client={"min_epochs": 2})
