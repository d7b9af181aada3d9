"""Take the same steps as FedAdam and FedYogi of Flower 1.42. Leave `server.optimizer` at its default."""

import fedloom


class Adaptive(fedloom.Algorithm):
    def __init__(self, eta: float, tau: float, beta_1: float = 0.9, beta_2: float = 0.99, yogi: bool = False):
        self.eta, self.tau, self.beta_1, self.beta_2, self.yogi = eta, tau, beta_1, beta_2, yogi

    def start(self, server):
        super().start(server)
        server.state.update(m=self.layout.zeros(), v=self.layout.zeros())

    def update(self, server, updates):
        delta, m, v, rate = updates["parameters"], server.state["m"], server.state["v"], self.eta
        m.lerp_(delta, 1 - self.beta_1)
        if self.yogi:
            v -= (1 - self.beta_2) * delta**2 * (v - delta**2).sign()
        else:
            v.lerp_(delta**2, 1 - self.beta_2)
            rate *= (1 - self.beta_2 ** (server.round + 1)) ** 0.5 / (1 - self.beta_1 ** (server.round + 1))
        delta.copy_(rate * m / (v.sqrt() + self.tau))
        super().update(server, updates)
