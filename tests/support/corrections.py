"""A user's algorithm with a correction, and the same one written as a gradient."""

import fedloom

PULL = 0.3


class _WithMomentum(fedloom.Algorithm):
    """The master sends its last mean delta, and each local step follows that too."""

    parameter_shaped = ("parameters", "momentum")

    def start(self, server):
        super().start(server)
        server.state["momentum"] = self.layout.zeros()

    def broadcast(self, server):
        return super().broadcast(server) | {"momentum": server.state["momentum"]}

    def update(self, server, updates):
        server.state["momentum"] = updates["parameters"].clone()
        super().update(server, updates)


class Momentum(_WithMomentum):
    @fedloom.sliceable
    def gradient_correction(self, client):
        return fedloom.Correction(pull=PULL, shift=client.message["momentum"])


class ByHand(_WithMomentum):
    def gradient(self, client, batch):
        loss = client.backward(batch)
        starts = self.layout.split(client.message["parameters"])
        shifts = self.layout.split(client.message["momentum"])
        for parameter, start, shift in zip(client.model.parameters, starts, shifts, strict=True):
            parameter.grad += PULL * (parameter.detach() - start) + shift
        return loss
