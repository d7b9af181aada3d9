"""The model that preference tuning started from, and its log-probabilities."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedloom.tasks.llm.chat import Tokens
from fedloom.tasks.llm.routers import Passes
from fedloom.tasks.llm.scoring import answer_log_probs, padded


@dataclass(frozen=True)
class Pairs:
    """A batch. Each pair has two rows in turn: chosen, then rejected."""

    ids: Tensor
    counted: Tensor
    lengths: list[int]
    digests: list[bytes]

    @classmethod
    def of(cls, pairs: Sequence[Sequence[Tokens]]) -> "Pairs":
        ids, counted = padded([row for pair in pairs for row in pair])
        lengths = [max(len(row.ids) for row in pair) for pair in pairs]
        return cls(ids, counted, lengths, [_digest(pair) for pair in pairs])

    def log_probs(self, passes: Passes) -> Tensor:
        """log π(chosen) and log π(rejected) of every pair."""
        return answer_log_probs(passes, self.ids, self.counted).view(-1, 2)

    def log_probs_of(self, passes: Passes, pair: int) -> Tensor:
        """As `log_probs` for one pair, with bits that do not depend on its batch."""
        part = slice(2 * pair, 2 * pair + 2), slice(self.lengths[pair])
        return answer_log_probs(passes, self.ids[part], self.counted[part])


class Reference:
    """A copy that shares the frozen weights, so with LoRA it costs one more adapter.

    It is a module of its own, since an algorithm may hook the policy's layers while it runs.
    """

    def __init__(self, model: nn.Module):
        shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
        # Not every device can copy a tensor's storage, as deepcopy would.
        buffers = {id(buffer): buffer.clone() for buffer in model.buffers()}
        self.model = copy.deepcopy(model, shared | buffers).requires_grad_(False).eval()
        self._known: dict[bytes, list[float]] = {}

    @torch.no_grad()
    def log_probs(self, pairs: Pairs) -> Tensor:
        for pair, digest in enumerate(pairs.digests):
            if digest not in self._known:
                self._known[digest] = pairs.log_probs_of(Passes(self.model), pair).tolist()
        return torch.tensor([self._known[digest] for digest in pairs.digests], device=pairs.ids.device)


def _digest(pair: Sequence[Tokens]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for row in pair:
        digest.update(len(row.ids).to_bytes(8) + row.ids.tobytes() + row.counted.tobytes())
    return digest.digest()
