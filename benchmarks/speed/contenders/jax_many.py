"""Many clients of an MLP in JAX. A round is one compiled function: `vmap` over clients, and `scan` over batches."""

from functools import partial

import common
import jax
import jax.numpy as jnp
import numpy as np
import protocol
from jax import Array

#: Each layer's weight, and then its bias.
Weights = list[Array]


def loss(weights: Weights, x: Array, y: Array) -> Array:
    for at in range(0, len(weights), 2):
        x = (jax.nn.relu(x) if at else x) @ weights[at] + weights[at + 1]
    return -jnp.take_along_axis(jax.nn.log_softmax(x), y[:, None], axis=1).mean()


def train(lr: float, weights: Weights, x: Array, y: Array) -> Weights:
    def step(weights: Weights, batch: tuple[Array, Array]) -> tuple[Weights, None]:
        return jax.tree.map(lambda weight, slope: weight - lr * slope, weights, jax.grad(loss)(weights, *batch)), None

    return jax.lax.scan(step, weights, (x, y))[0]


@partial(jax.jit, static_argnums=0)
def one_round(lr: float, weights: Weights, x: Array, y: Array, cohort: Array) -> Weights:
    trained = jax.vmap(partial(train, lr, weights))(x[cohort], y[cohort])
    return jax.tree.map(lambda rows: rows.mean(axis=0), trained)


def main() -> None:
    options = protocol.arguments()
    model = common.NETWORKS[options.network].build()
    weights = [jnp.asarray(array.T) for array in common.arrays_of(model)]
    x, y = (
        jnp.asarray(tensor.numpy()).reshape(common.CLIENTS, -1, options.batch, *tensor.shape[1:])
        for tensor in common.fashion(options.data, "train", options.network)
    )
    random, log = np.random.default_rng(0), protocol.Log(options.out)
    for _ in range(options.rounds):
        cohort = random.choice(common.CLIENTS, common.COHORT, replace=False)
        weights = jax.block_until_ready(one_round(options.lr, weights, x, y, cohort))
        log.round(len(cohort))
    common.load(model, (np.array(weight).T for weight in weights))
    log.write(test={"accuracy": common.accuracy(model, options.data, options.network)})


if __name__ == "__main__":
    main()
