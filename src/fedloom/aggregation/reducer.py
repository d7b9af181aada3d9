"""The reducer: how clients' updates become one. This class takes their weighted mean, and the others derive from it.

At a worker, `GroupSum` adds up a group's clients, and `SubtreeSum` perhaps several groups. At the master,
`Reducer.collect` asks the sites, checks and decodes what comes back, and adds it over the same tree.

A new reducer is one module in `reducers/`. If it needs `Need.SINGLE_DELTAS`, its `add` gets each client's own update,
and `finish` gives the result. One that needs further steps with the sites overrides `collect`, as `secure.py` does.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor

from fedloom.aggregation.formats import UploadFormat
from fedloom.aggregation.part import DELTA, Forking, Need, Part, Sender, Uploads
from fedloom.aggregation.staging import Staged, Staging, room_in_memory
from fedloom.aggregation.sums import ChunkedSum, RunningMean, TreeSum, Update, Weight, subtree_weight, total_weight
from fedloom.aggregation.transforms.clip import clip_norm
from fedloom.aggregation.transforms.codec import Codec
from fedloom.aggregation.tree import Group, Subtree, cut, number_leaves, width_for
from fedloom.aggregation.work import Asker, Found, Query, Request, Result, Sum, Work, trained_clients
from fedloom.algorithm import Algorithm, ClientResult, Server, Updates, replaces
from fedloom.config.job import Job
from fedloom.config.training import Aggregate
from fedloom.evaluation.evaluator import TEST_SHARDS
from fedloom.model.tensors import Recycler, Tensors, is_finite, prefixed
from fedloom.protos import control_pb2 as pb
from fedloom.site import Site
from fedloom.system.fault_points import fault_point

BySite = Mapping[Site, Sequence[str]]
#: Uploads count as large if no more than this many can wait in memory.
_FEW_UPLOADS = 12


class GroupSum:
    """What a worker uploads for one group of clients."""

    def __init__(self, format: UploadFormat, round: int, size: int, memory: Recycler) -> None:
        self._format = format
        self._round = round
        self._uploads = format.uploads(round)
        self._is_one_client = size == 1  # whose tensors need no copy
        self._count = 0
        self._mean = RunningMean(self._uploads, memory)
        #: The uploads that travel for each client, under their names on the wire.
        self._unsummed: Tensors = {}
        #: Encoded deltas wait here until they would take more bytes than their decoded mean.
        self._encoded: list[tuple[Tensors, Weight]] = []
        self._decoded_mean = RunningMean(self._uploads, memory)

    def add(self, client: ClientResult, upload: Tensors, stored: Tensors) -> Tensors:
        """Add a client whose state before the round was `stored`. Gives what transforms add to its next state."""
        weight = self._format.weight(client)
        sender = Sender(client.id, self._round, stored, kept={})
        unsummed = self._format.unsummed(self._round, 1)
        own = {name: tensor for name, tensor in upload.items() if name in unsummed}
        summed = {name: tensor for name, tensor in upload.items() if name not in unsummed}
        if self._format.encodes:
            encoded = {DELTA: own.pop(DELTA)}
            for transform in self._format.transforms:
                encoded = transform.encode(encoded, sender)
            self._encoded.append((self._keep(encoded), weight))
        self._unsummed |= prefixed(str(self._count), self._keep(own))
        self._count += 1
        if self._is_one_client:
            self._mean.tensors = summed
        else:
            self._mean.add(summed, weight)

        if self._encoded and DELTA not in self._format.unsummed(self._round, self._count):
            self._decode_waiting()
        return sender.kept

    def _decode_waiting(self) -> None:
        for encoded, weight in self._encoded:
            self._decoded_mean.add(_decode_client(self._format, self._round, encoded), weight)
        self._encoded.clear()

    def add_rows(self, clients: Sequence[ClientResult], deltas: Tensor) -> None:
        """For several clients that upload a delta alone, and keep no state. It takes over `deltas`."""
        format = self._format
        codec = format.transforms[0] if len(format.transforms) == 1 else None
        travel_singly = DELTA in format.unsummed(self._round, self._count + len(clients))
        if travel_singly and not format.encodes:
            self._unsummed |= {f"{index}/{DELTA}": row for index, row in enumerate(deltas.unbind(), self._count)}
            self._count += len(clients)
        elif isinstance(codec, Codec) and not travel_singly:
            self._decode_waiting()
            decoded = codec.round_trips(deltas, self._round, [client.id for client in clients])
            whole = format.group_weight(clients)
            shares = decoded.new_tensor([format.weight(client) / whole for client in clients])
            self._decoded_mean.add({DELTA: decoded.mul_(shares[:, None]).sum(0)}, whole)
            self._count += len(clients)
        else:
            for client, row in zip(clients, deltas.unbind(), strict=True):
                self.add(client, {DELTA: row}, {})

    def add_mean(self, clients: Sequence[ClientResult], delta: Tensor) -> None:
        """For several clients that upload a plain delta alone: their weighted mean."""
        self._mean.add({DELTA: delta}, self._format.group_weight(clients))
        self._count += len(clients)

    def add_difference(self, client: ClientResult, start: Tensor, end: Tensor) -> None:
        """For a client that uploads a plain delta alone. `end` becomes `start`."""
        self._mean.add_difference(DELTA, start, end, self._format.weight(client))
        self._count += 1

    def encode(self) -> Tensors:
        """The group's upload."""
        wire = self._mean.tensors | self._decoded_mean.tensors | self._unsummed
        for index, (encoded, _) in enumerate(self._encoded):
            wire |= prefixed(str(index), encoded)
        return wire

    def _keep(self, tensors: Tensors) -> Tensors:
        """An algorithm may give its next client's upload in the same memory."""
        return tensors if self._is_one_client else {name: tensor.clone() for name, tensor in tensors.items()}


def _decode_client(format: UploadFormat, round: int, tensors: Tensors) -> Tensors:
    for transform in reversed(format.transforms):
        if not transform.linear:
            tensors = transform.decode(tensors, format.uploads(round), age=0)
    return tensors


def _decode_group(format: UploadFormat, round: int, clients: Sequence[ClientResult], wire: Tensors) -> list[Tensors]:
    """A group's upload as one update, or as one for each client if the master must see those.

    The uploads with `reduce="each"` go into the clients' own `tensors`.
    """
    uploads = format.uploads(round)
    unsummed = format.unsummed(round, len(clients))
    singles = []
    mean = RunningMean(uploads, Recycler(), on_any_device=True)
    by_client: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in wire.items():
        place, _, own_name = name.partition("/")
        by_client[place][own_name] = tensor
    for index, client in enumerate(clients if unsummed else []):
        own = by_client[str(index)]
        if DELTA in unsummed:
            own = _decode_client(format, round, own)
        client.tensors = {name: own.pop(name).clone() for name in unsummed if uploads[name].reduce == "each"}
        if format.single_updates:
            singles.append(own)
        elif len(clients) == 1:
            mean.tensors = own
        else:
            mean.add(own, format.weight(client))
    summed = {name: wire[name] for name in uploads if name not in unsummed}
    return singles or [summed | mean.tensors]


class SubtreeSum:
    """What a worker uploads for the groups of a subtree. The master would get the same bits from the single groups."""

    def __init__(self, format: UploadFormat, round: int, groups: int, staging: Staging) -> None:
        self._format = format
        self._round = round
        self._tree = TreeSum(format.uploads(round), range(groups), staging)
        self._count = 0

    def add(self, message: pb.Result, wire: Tensors) -> None:
        """Add the next group."""
        update = None
        if clients := trained_clients(message):
            [tensors] = _decode_group(self._format, self._round, clients, wire)
            update = Update(Staged.borrow(tensors), self._format.group_weight(clients))
        self._tree.add(Subtree(self._count), update)
        self._count += 1

    def encode(self) -> Tensors:
        return self._tree.finish()


class RunAccess(NamedTuple):
    """What a reducer may use of the run that it serves."""

    name: str
    folder: Path
    #: For files that need not outlast a round.
    scratch: Path
    rounds_done: int
    #: The server's state.
    state: Tensors
    #: Raises unless this master still holds the folder.
    check_folder: Callable[[], None] = lambda: None
    #: The rounds that have a checkpoint, and a wait for the one that is being written.
    checkpointed_rounds: Callable[[], Sequence[int]] = tuple
    wait_for_checkpoint: Callable[[], None] = lambda: None


class Forger(Protocol):
    """In a study of robustness, it stands for attackers that know the other updates of their round."""

    def begin(self, staging: Staging) -> None: ...

    def holds_back(self, leaf: int, update: Update, site: Site) -> bool:
        """It sees each client's update, in a fixed order."""

    def forged(self) -> Iterator[tuple[int, Update]]:
        """Each leaf that it has held back, with the update to put there."""


class Reducer(Part):
    key = "server.aggregate"
    needs = Need.NOTHING
    #: Whether the master learns each client's size, steps and metrics, and each site's sum.
    sees_clients = True
    #: The fewest sites that a sum can have.
    min_sites = 0
    #: If sums go on without a lost site: the seconds for which it is waited for, the first time.
    patience: float | None = None
    #: What the operator can do when the run waits for a site.
    choices_while_waiting: Sequence[str] = ()
    #: Whether a round must never run again once it has counted.
    checkpoints_each_round = False
    forger: Forger | None = None

    def __init_subclass__(cls) -> None:
        if "add" in vars(cls) and Need.SINGLE_DELTAS not in cls.needs:  # the run would silently take the plain mean
            raise TypeError(f"{cls.__name__}.add() is never called unless its `needs` include Need.SINGLE_DELTAS")

    def __init__(self, job: Job, format: UploadFormat, rule: Aggregate, bound: float | None) -> None:
        super().__init__(job)
        self.format = format
        #: The reducer's own keys, from `server.aggregate`.
        self.rule = rule
        #: How far one client may move the buffers. That follows from the whole cohort, so the reducer must apply it.
        self.bound = bound
        self._tree: TreeSum | None = None

    def compress_with(self, codec: Codec) -> None:
        """For a reducer that sees no client's delta. The job's compression is then its own affair, and no transform."""

    def check_new_run(self) -> None:
        """Refuse settings with which a stored run may go on, but no new one may begin."""

    def open(self, run: RunAccess) -> None:
        """On the master, before the first round. Changes nothing if it refuses the run."""
        self.run = run
        self.staging = Staging(run.scratch)

    def copy_into_fork(self, fork: Forking) -> list[Path]:
        """Copy what the reducer keeps beside the checkpoints. Gives the files that are yet to be flushed to disk."""
        return []

    def release_memory(self) -> None:
        self.staging.release_memory()

    # Who is asked

    def select(self, server: Server, algorithm: Algorithm) -> list[str]:
        """The round's cohort, in which a client may come more than once."""
        if replaces(algorithm, "select"):
            server.clients = list(server.clients)  # its own copy, to shuffle or to sort
        return list(algorithm.select(server, self.job.cohort_size(len(server.clients))))

    def amend_cohort(self, chosen: BySite, round: int, algorithm: Algorithm) -> BySite:
        """The clients that train, given those that were selected."""
        return chosen

    def amend_evaluated(self, chosen: BySite, round: int) -> BySite:
        """The clients that are evaluated, given those that were sampled for it."""
        return chosen

    def cut(self, chosen: BySite, group_size: int | None, apart: Mapping[str, int]) -> list[Group]:
        """The pieces of work for these clients. Those in `apart` must not hold up others."""
        return cut(chosen, group_size, apart)

    def orders(self, cohort: int) -> bytes:
        """What the reducer's half at a site must know to train for a round of so many clients."""
        return b""

    def test_shards(self) -> range:
        """The pieces of work for a site's test data."""
        return range(TEST_SHARDS)

    # Asking the sites for a sum

    def expected_upload(self, work: Work, message: pb.Result, clients: int) -> Uploads:
        """The tensors that must follow a result in which so many clients have trained."""
        return self.format.wire(work.round, clients)

    def collect_figures(self, request: Request, sites: Asker) -> Sum:
        """Have work done that gives metrics alone, and add those up."""
        total = Sum()

        def count(result: Result) -> bool:
            total.add_result(result)
            return True

        total.missing = sites.collect(request, count)
        return total

    def ask(self, query: Query[Found], request: Request, sites: Asker) -> Found | None:
        """Have a query's work done, and give what it finds. None if too few sites have something to add."""
        return query.from_results(self.collect_figures(request, sites).results)

    def collect(self, round: int, requests: Sequence[Request], sites: Asker) -> Sum:
        """Have a round's clients trained, and add up their updates. `updates` then gives the tensors."""
        leaves = self._leaves([work for request in requests for work in request.work])
        self._open_sum(round, leaves)
        total = Sum()
        # The tree gives the same bits in any order, so large uploads need not wait for their turn. Figures must.
        as_they_come = self._adds_as_they_come(max((work.upload_bytes for work in leaves), default=0))
        tree = self._tree
        assert tree is not None
        tree.keeps_halves = as_they_come
        added: dict[Result, list[ClientResult]] = {}

        def add(result: Result) -> None:
            clients = trained_clients(result.message, result.work.repeats)
            if not self._add_upload(result, clients, leaves[result.work], age=round - result.work.round):
                return
            added[result] = clients
            if as_they_come:
                result.release_upload()
                tree.make_room()

        def count(result: Result) -> bool:
            if result not in added:
                add(result)
            clients = added.pop(result, None)
            if clients is None:
                return False
            total.add_result(result)
            total.clients += clients
            total.sizes |= {client.id: client.examples for client in clients}
            fault_point("summing", round=round)
            return True

        try:
            for request in requests:
                with self._draining(request, leaves) if as_they_come else nullcontext():
                    total.missing += sites.collect(request, count, add if as_they_come else None)
        except BaseException:  # the run may go on with the round given up, as when a site is retired
            total.drop_states()
            raise
        self._add_forged()
        total.examples = sum(total.sizes.values())
        return total

    def _add_forged(self) -> None:
        for leaf, update in self.forger.forged() if self.forger else ():
            if self.bound:
                clip_norm(update.tensors[DELTA], self.bound)
            self._add_leaves([leaf], [update])

    def _adds_as_they_come(self, largest_upload: int) -> bool:
        return not self.format.single_updates and room_in_memory(largest_upload) <= _FEW_UPLOADS

    def _draining(self, request: Request, leaves: Mapping[Work, list[int]]) -> AbstractContextManager[None]:
        # Under a time limit, no upload may be late because it has waited for another.
        waiting = [] if request.timeout else request.work
        return self.staging.draining({work: leaves[work][0] for work in waiting})

    def _leaves(self, work: Sequence[Work]) -> dict[Work, list[int]]:
        """Each piece of work is a leaf of the tree, or each of its clients if the master must see those."""
        owners = []
        for piece in work:
            owners += [piece] * (len(piece.clients) if self.format.single_updates else 1)
        leaves: dict[Work, list[int]] = {piece: [] for piece in work}
        for piece, number in zip(owners, number_leaves([piece.site for piece in owners]), strict=True):
            leaves[piece].append(number)
        return leaves

    def _open_sum(self, round: int, leaves: Mapping[Work, Sequence[int]]) -> None:
        self._drop_open_sum()
        self._tree = TreeSum(self.format.uploads(round), [n for own in leaves.values() for n in own], self.staging)
        self.begin(self.format.uploads(round))
        if self.forger:
            self.forger.begin(self.staging)

    def _drop_open_sum(self) -> None:
        """Of a round that was given up."""
        if self._tree is not None:
            self._tree.release()

    def _add_upload(self, result: Result, clients: list[ClientResult], leaves: list[int], age: int) -> bool:
        """False, with nothing added, if its values are not finite."""
        assert self._tree is not None
        if result.gathered:
            return self._add_subtree(result, *result.gathered)
        if result.summed_with:
            messages = [result.message, *result.summed_with]
            weights = [self.format.group_weight(trained_clients(message)) for message in messages]
            return self._add_subtree(result, Subtree(leaves[0], width_for(len(messages))), subtree_weight(weights))
        if result.is_summed:
            return True
        updates = self._decode(result, clients, age) if clients else []
        if not self._are_finite(updates, clients):
            return False
        if self.forger and updates:
            pairs = zip(leaves, updates, strict=False)
            passed = {leaf: one for leaf, one in pairs if not self.forger.holds_back(leaf, one, result.work.site)}
            leaves = [*passed, *leaves[len(updates) :]]
            updates = list(passed.values())
        if any(update.staged is result.upload for update in updates):
            result.upload = None  # the sum grows in its memory
        self._add_leaves(leaves, updates)
        return True

    def _are_finite(self, updates: Sequence[Update], clients: Sequence[ClientResult]) -> bool:
        own_tensors = (tensor for client in clients for tensor in client.tensors.values())
        return all(update.staged.is_finite() for update in updates) and all(map(is_finite, own_tensors))

    def _add_leaves(self, leaves: Sequence[int], updates: Sequence[Update]) -> None:
        assert self._tree is not None
        for leaf, update in zip(leaves, updates, strict=False):
            self._tree.add(Subtree(leaf), self.add(update) if self.format.single_updates else update)
        for leaf in leaves[len(updates) :]:
            self._tree.add(Subtree(leaf), None)

    def _decode(self, result: Result, clients: list[ClientResult], age: int) -> list[Update]:
        round = result.work.round
        repeats = result.work.repeats
        upload = result.upload or Staged.borrow({})
        if not (self.format.transforms or self.format.unsummed(round, len(clients))):
            return [Update(upload, self.format.group_weight(clients) * repeats, repeats)]
        updates = []
        owners = [[client] for client in clients] if self.format.single_updates else [clients]
        for owner, tensors in zip(owners, _decode_group(self.format, round, clients, upload.tensors()), strict=True):
            for transform in reversed(self.format.transforms):
                if transform.linear:
                    tensors = transform.decode(tensors, self.format.uploads(round), age)
            client = owner[0].id if self.format.single_updates else ""
            updates.append(Update(Staged.borrow(tensors), self.format.group_weight(owner) * repeats, repeats, client))
        return updates

    def _add_subtree(self, result: Result, subtree: Subtree, weight: Weight) -> bool:
        assert self._tree is not None
        update = None
        if result.upload is not None:
            if not result.upload.is_finite():
                return False
            update = Update(result.upload, weight)
            result.upload = None
        self._tree.add(subtree, update)
        return True

    # What another rule than the mean overrides

    def begin(self, uploads: Uploads) -> None:
        """A round's updates follow."""

    def add(self, update: Update) -> Update | None:
        """Under `Need.SINGLE_DELTAS`: take the next client's update, and give what of it goes into the mean.

        Its tensors are valid during the call alone.
        """
        return update

    def finish(self, mean: Tensors, server: Server) -> Tensors | None:
        """The round's reduced uploads, given the `mean` of what `add` has passed on. None leaves the model alone."""
        return mean

    def opening_line(self) -> dict[str, float]:
        """What to add to the metrics line of round 0."""
        return {}

    def exhausted(self, server: Server, round: int) -> bool:
        """Whether it is known already that `round` may not run."""
        return False

    # The result

    def updates(self, total: Sum, server: Server) -> Updates | None:
        """What the algorithm gets of the sum that was last collected. None if there is nothing to make a model from."""
        assert self._tree is not None
        tensors = self.finish(self._tree.finish(), server)
        if tensors is None:
            return None
        clients = [] if Need.NO_OTHER_UPLOADS in self.needs else total.clients
        self._set_shares(clients)
        return Updates(clients, tensors) if tensors or clients else None

    @property
    def gives_plain_mean(self) -> bool:
        """Whether `updates` gives the tree's sum as it is."""
        return type(self).finish is Reducer.finish and type(self).updates is Reducer.updates

    def mean_in_chunks(self) -> ChunkedSum:
        """In the place of `updates`, if that gives the plain mean and some client counts."""
        assert self._tree is not None
        return self._tree.finish_in_chunks(DELTA)

    def _set_shares(self, clients: Iterable[ClientResult]) -> None:
        weights = [(client, self.format.weight(client) * client.repeats) for client in clients]
        whole = total_weight(weight for _, weight in weights)
        for client, weight in weights:
            client.weight = weight / whole
