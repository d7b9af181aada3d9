"""Several global models: each has a format, a sum and a tree of its own, for the clients that have chosen it.

A group uploads what each model's clients would upload as a group of their own, under names such as
`model 1/parameters`. So nothing travels for a model that none of them has trained.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from fedloom.aggregation.formats import UploadFormat
from fedloom.aggregation.part import DELTA, Uploads
from fedloom.aggregation.reducer import GroupSum, Reducer
from fedloom.aggregation.staging import Staged
from fedloom.aggregation.work import Result, Sum, Work, trained_clients
from fedloom.algorithm import ClientResult, Server, Updates
from fedloom.errors import InputError
from fedloom.model.tensors import Recycler, Tensors, prefixed, under
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Faulty


def _prefix(model: int) -> str:
    return f"model {model}"


def _by_model(clients: Iterable[ClientResult]) -> dict[int, list[ClientResult]]:
    found = defaultdict(list)
    for client in clients:
        found[client.model].append(client)
    return dict(sorted(found.items()))


class FormatByModel(UploadFormat):
    def __init__(self, whole: UploadFormat, sizes: Callable[[], Sequence[int]]) -> None:
        """`whole` has the uploads as the algorithm declares them, and `sizes` gives the size of each model's delta."""
        super().__init__(whole.uploads, whole.layout, whole.transforms, whole.weighting, whole.single_updates)
        self._sizes = sizes

    @cached_property
    def models(self) -> list[UploadFormat]:
        sizes = list(self._sizes())
        if not (sizes and all(isinstance(size, int) and size > 0 for size in sizes)):
            raise InputError(f"the algorithm's models() gave {sizes!r:.80}. Give each model's number of parameters.")
        declared = [partial(self._uploads_of, size) for size in sizes]
        return [
            UploadFormat(one, self.layout, self.transforms, self.weighting, self.single_updates) for one in declared
        ]

    def _uploads_of(self, size: int, round: int) -> Uploads:
        uploads = self.uploads(round)
        return uploads | {DELTA: replace(uploads[DELTA], size=size)} if DELTA in uploads else uploads

    def of_model(self, model: int) -> UploadFormat:
        return self.models[model]

    def wire_bytes(self, round: int, clients: int) -> int:
        """At most, since the clients have yet to choose."""
        most = min(clients, len(self.models))
        return most * max(format.wire_bytes(round, clients) for format in self.models)

    def client_bytes(self, round: int, clients: Sequence[ClientResult]) -> int:
        return sum(self.models[model].client_bytes(round, own) for model, own in _by_model(clients).items())

    def is_summable(self, round: int) -> bool:
        return False


class GroupSumByModel(GroupSum):
    def __init__(self, format: UploadFormat, round: int, size: int, memory: Recycler) -> None:
        super().__init__(format, round, size, memory)
        self._new_sum = partial(GroupSum, round=round, size=size, memory=memory)
        self._sums: dict[int, GroupSum] = {}

    def add(self, client: ClientResult, upload: Tensors, stored: Tensors) -> Tensors:
        """What compression has lost of one model's delta is dropped when the client turns to another."""
        if client.model not in self._sums:
            self._sums[client.model] = self._new_sum(self._format.of_model(client.model))
        prefix = _prefix(client.model)
        return prefixed(prefix, self._sums[client.model].add(client, upload, under(prefix, stored)))

    def encode(self) -> Tensors:
        wire: Tensors = {}
        for model, total in sorted(self._sums.items()):
            wire |= prefixed(_prefix(model), total.encode())
        return wire


class MeanByModel(Reducer):
    format: FormatByModel

    @cached_property
    def _means(self) -> list[Reducer]:
        means = [Reducer(self.job, format, self.rule, self.bound) for format in self.format.models]
        for mean in means:
            mean.staging = self.staging
        return means

    def expected_upload(self, work: Work, message: pb.Result, clients: int) -> Uploads:
        expected: Uploads = {}
        for model, own in _by_model(trained_clients(message) if clients else []).items():
            if model >= len(self.format.models):
                raise Faulty(f"it claims to have trained the model {model}, which the algorithm does not have")
            wire = self.format.models[model].wire(work.round, len(own))
            expected |= {f"{_prefix(model)}/{name}": upload for name, upload in wire.items()}
        return expected

    def _adds_as_they_come(self, largest_upload: int) -> bool:
        return False  # that makes room for one tree alone

    def _open_sum(self, round: int, leaves: Mapping[Work, Sequence[int]]) -> None:
        super()._open_sum(round, {})
        for mean in self._means:
            mean._open_sum(round, leaves)

    def _add_upload(self, result: Result, clients: list[ClientResult], leaves: list[int], age: int) -> bool:
        wire = result.upload.tensors() if result.upload else {}
        decoded = {}
        for model, own in _by_model(clients).items():
            part = replace(result, upload=Staged.borrow(under(_prefix(model), wire)))
            decoded[model] = self._means[model]._decode(part, own, age)
        if not self._are_finite([update for updates in decoded.values() for update in updates], clients):
            return False
        for model, mean in enumerate(self._means):
            mean._add_leaves(leaves, decoded.get(model, []))
        return True

    def updates(self, total: Sum, server: Server) -> Updates | None:
        by_model = {}
        for model, own in _by_model(total.clients).items():
            # Copies, since a client's share of its model's mean is not its share of the round.
            updates = self._means[model].updates(Sum(clients=[replace(client) for client in own]), server)
            assert updates is not None
            by_model[model] = updates
        self._set_shares(total.clients)
        return Updates(total.clients, {}, by_model) if by_model else None
