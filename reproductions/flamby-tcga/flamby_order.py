"""The batches that FLamby's benchmark draws from a seed, as lists of rows. On this data they decide the result."""

from itertools import chain, islice

import torch

BATCH_SIZE = 8
EPOCHS_ALONE = 30
ROUNDS = 5
STEPS = 100
#: One for each region, and one for the pooled test set.
TEST_LOADERS = 7


class Loaders:
    """Draws as torch's `DataLoader`s do from the global generator, after `torch.manual_seed(seed)`."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def draw_seed(self):
        return int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))

    def one_pass(self, size):
        self.draw_seed()  # every loader draws one for its processes
        order = torch.randperm(size, generator=torch.Generator().manual_seed(self.draw_seed()))
        return [batch.tolist() for batch in order.split(BATCH_SIZE)]

    def passes(self, size):
        while True:
            yield from self.one_pass(size)

    def take_turns(self, sizes, first_passes):
        """Each region's batches. A region begins a new pass whenever it runs out, so their draws interleave."""
        streams = [chain(first, self.passes(size)) for size, first in zip(sizes, first_passes, strict=True)]
        taken = [[] for _ in sizes]
        for _ in range(ROUNDS):
            for batches, stream in zip(taken, streams, strict=True):
                batches += islice(stream, STEPS)
        return taken


def batches_alone(size, seed):
    loaders = Loaders(seed)
    return [batch for _ in range(EPOCHS_ALONE) for batch in loaders.one_pass(size)]


def batches_together(sizes, seed):
    """Loader processes draw each region's first pass before FLamby seeds the strategy.

    So those passes follow from where the strategy before it, and its test, have left the generator.
    """
    before = Loaders(seed)
    before.take_turns(sizes, [range(0, size, BATCH_SIZE) for size in sizes])  # only a pass's length matters here
    for _ in range(TEST_LOADERS):
        before.draw_seed()
    return Loaders(seed).take_turns(sizes, [before.one_pass(size) for size in sizes])
