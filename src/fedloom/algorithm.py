"""The interface of every federated algorithm, and the objects that its methods receive. The base class is FedAvg.

An algorithm gives the same bits for any number of workers, and after any crash, if it follows these rules:

- What must outlast a round is a named tensor in `server.state` or in `client.state`.
- `server.state` changes only in `start`, `update` and `recount_states`.
- `client.message` is only read.

It may keep any tensor that it is handed, but `server.step` changes `server.state["parameters"]` in place.
"""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedloom.config.job import Job
from fedloom.correction import Correction, Corrector
from fedloom.errors import InputError, UnskippableError, user_code
from fedloom.model import optimizers
from fedloom.model.flat import FlatModel, sendable
from fedloom.model.layout import SEGMENTS, Layout
from fedloom.model.load_check import load_checked
from fedloom.model.seeding import derive, sample
from fedloom.model.tensors import Tensors, prefixed, under
from fedloom.task import Task, is_built_in

Method = TypeVar("Method", bound=Callable[..., Any])
#: The key in `client.scratch` under which a client's correction lasts from step to step.
_CORRECTOR = "fedloom.corrector"

log = logging.getLogger("fedloom")


class Client(Protocol):
    """One client in one round, as the algorithm sees it on a worker."""

    id: str
    round: int
    #: The size of its training data.
    examples: int
    #: Its training data.
    data: Any
    #: It follows from the job's seed, the round and the client's id.
    seed: int
    #: The steps begun so far in this round.
    steps: int
    #: The worker's resident model: `model.module` is the `nn.Module`, `model.parameters` what clients share.
    #: `model.weights()` copies its weights as flat tensors, and `model.load(weights)` sets them.
    model: FlatModel
    #: What `Algorithm.broadcast` sent, on the model's device. All clients share it: do not change it.
    message: Tensors
    #: Kept from round to round if the algorithm sets `keeps_client_state`. Empty at first.
    state: Tensors
    #: Anything to carry from one of the algorithm's methods to the next. Gone with the client.
    scratch: dict[str, Any]
    #: Events to count. The round's totals go into its metrics line under "counts".
    counts: Counter[str]

    @property
    def optimizer(self) -> Optimizer:
        """The job's client optimizer, at this round's learning rate. Made at first use."""

    @property
    def lr(self) -> float:
        """This round's learning rate."""

    def batches(self) -> Iterator[Any]:
        """One batch for each local step, to hand to `backward` or `loss`. Seeds the step."""

    def backward(self, batch: Any) -> Tensor:
        """Replace the gradients with this batch's, clipped if the job says so, and give its loss."""

    def loss(self, batch: Any) -> Tensor:
        """The batch's loss, with no gradients. The first pass over a batch is the one in the metrics."""

    def discard(self) -> None:
        """Keep the current batch out of the training metrics."""

    def fresh_copy(self) -> "Client":
        """The same client from its first step, with an optimizer of its own. Its metrics are not reported."""


@dataclass
class ClientResult:
    """What the master knows of one client of the round."""

    id: str
    examples: int
    steps: int
    #: The client's mean training loss, and its other training metrics.
    metrics: dict[str, float] = field(default_factory=dict)
    #: The metric that softmax weighting reads.
    score: float = 0.0
    #: How often `select` named it. It trains once, and counts that many times in every mean.
    repeats: int = 1
    #: Its share of the round's mean. The shares add up to 1.
    weight: float = 0.0
    #: Its own uploads, those declared with `reduce="each"`.
    tensors: Tensors = field(default_factory=dict)


@dataclass
class Updates:
    """What the round's clients have given. `updates[name]` is the reduced upload of that name."""

    #: The clients that count, in a fixed order.
    clients: list[ClientResult]
    #: The reduced uploads by name. They are the algorithm's to keep, or to change in place.
    tensors: Tensors

    def __getitem__(self, name: str) -> Any:
        return self.tensors[name]


def check_tensors(state: Mapping[Any, Any], owner: str) -> None:
    for name, value in state.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise UnskippableError(
                f"{owner}[{name!r}] is a {type(value).__name__}, but it can keep only tensors, under names that are "
                "text. Wrap a number in torch.tensor()."
            )


class Server:
    """The master's state, as an algorithm sees it."""

    def __init__(
        self,
        job: Job,
        model: Callable[[], FlatModel],
        layout: Callable[[], Layout],
        sizes: Callable[[int], Mapping[str, int]],
        hides_sizes: bool = False,
    ) -> None:
        #: The round in progress, from 1.
        self.round = 0
        #: The roster, sorted.
        self.clients: Sequence[str] = ()
        #: Checkpointed. Change it in `start` and `update` alone, since a round may be cut short before that.
        self.state: Tensors = {}
        #: JSON values to add to this round's metrics line.
        self.log: dict[str, Any] = {}
        #: Gives the master's own model, building it if need be. In `start`, it is the starting model.
        self.model = model
        self._job = job
        self._layout = layout
        self._sizes = sizes
        #: If so, `_sizes` tells only how many clients are empty.
        self._hides_sizes = hides_sizes
        self._stepped = False
        self._optimizer: torch.optim.Optimizer | None = None
        self._restored: Tensors = {}

    @property
    def sizes(self) -> Mapping[str, int]:
        """Each client's number of examples. The first use has the sites count them, and the run remembers."""
        if self._hides_sizes:
            raise InputError(
                "the algorithm reads server.sizes, which server.aggregate: secure hides. Upload what it needs to a sum."
            )
        return self._sizes(self.round)

    def count_nonempty(self) -> int:
        """How many clients of the roster have any examples. The master knows that even if it sees only sums."""
        return sum(1 for size in self._sizes(self.round).values() if size > 0)

    def sample(self, count: int) -> list[str]:
        """A uniform sample of the roster that depends on the seed and the round alone."""
        return sample(self.clients, count, derive(self._job.seed, "cohort", self.round))

    def step(self, delta: Tensor) -> None:
        """Step the server optimizer on `state["parameters"]`, with the flat `delta` as its gradient."""
        only_subtracts = self._prepare_step()
        assert self._optimizer is not None
        flat = self.state["parameters"]
        if only_subtracts and (delta.shape, delta.dtype) == (flat.shape, flat.dtype):
            with torch.set_grad_enabled(False):
                flat.sub_(delta)  # FedAvg, in one call for all tensors
            return
        layout = self._layout()
        group = self._optimizer.param_groups[0]
        for parameter, view, gradient in zip(group["params"], layout.split(flat), layout.split(delta), strict=True):
            parameter.data = view
            parameter.grad = gradient
        optimizers.step(self._optimizer)
        for parameter in group["params"]:
            parameter.grad = None

    def _prepare_step(self) -> bool:
        """Set up the optimizer for this round. True if subtracting the delta would do all of its work."""
        settings = self._job.server
        layout = self._layout()
        self._stepped = True
        self._separate()
        flat = self.state["parameters"]
        if self._optimizer is None:
            self._optimizer = optimizers.build(settings.optimizer, [nn.Parameter(view) for view in layout.split(flat)])
            optimizers.import_state(self._optimizer, self._layout().names(), self._restored)
            self._restored = {}
        group = self._optimizer.param_groups[0]
        group["lr"] = self._optimizer.defaults["lr"] * settings.schedule.factor(self.round)
        # If the parameters have moved, the optimizer's own step lets go of their old memory.
        has_moved = group["params"][0].data_ptr() != flat.data_ptr()
        return not has_moved and optimizers.only_subtracts(self._optimizer)

    def _separate(self) -> None:
        """Give each entry of `state` its own memory, as a resume would. A step then changes the parameters alone."""
        check_tensors(self.state, "server.state")
        if len(self.state) < 2:
            return
        seen = set()
        parameters_first = sorted(self.state, key=lambda name: name != "parameters")
        for name in parameters_first:
            memory = self.state[name].untyped_storage().data_ptr()
            if memory in seen:
                self.state[name] = self.state[name].clone()
            seen.add(memory)

    def snapshot(self) -> Tensors:
        """Everything to checkpoint. Not a copy."""
        kept = optimizers.export_state(self._optimizer, self._layout().names()) if self._optimizer else self._restored
        return prefixed("state", self.state) | prefixed("optimizer", kept)

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        self.state = under("state", snapshot)
        self._restored = under("optimizer", snapshot)
        self._optimizer = None


@dataclass(frozen=True)
class Upload:
    """A flat tensor that each client sends. The master refuses any other size or dtype.

    `mean` uses the job's weighting. With `each`, `size` is a limit, and every client's own
    tensor reaches the master, so keep it small.
    """

    size: int
    reduce: Literal["mean", "sum", "max", "each"] = "mean"
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.reduce not in ("mean", "sum", "max", "each"):
            raise InputError(f"an Upload's reduce is {self.reduce!r}. Choose from: mean, sum, max, each.")


def sliceable(method: Method) -> Method:
    """Declare that an algorithm's method is right on slices, so that it may run under `cluster.parallel`.

    There, each rank holds a slice of the parameters, and of the tensors named in `Algorithm.parameter_shaped`.
    Elementwise arithmetic is right on slices, and a norm or a top-k is not. Of any other tensor that a client uploads
    or keeps, rank 0's counts.
    """
    vars(method)["is_sliceable"] = True
    return method


def is_sliceable(method: Callable[..., Any]) -> bool:
    return getattr(method, "is_sliceable", False)


class Algorithm:
    """Override what differs from FedAvg. The constructor gets the job's `algorithm.*` keys.

    The master and each worker have an instance of their own. Nothing kept on it is checkpointed
    or shared: what must last belongs in `server.state` or `client.state`.
    """

    #: The default of `server.weighting`.
    weighting: Literal["examples", "uniform"] = "examples"
    #: Whether each client's `state` is kept between rounds.
    keeps_client_state = False
    #: False when weights never travel. Each worker then makes the starting model, proven by a checksum.
    sends_weights = True
    #: Why it cannot work with a bound, a median or noise on the deltas, if it cannot.
    needs_plain_mean = ""
    #: Whether it must know of each local step, so that a task cannot bring its own loop.
    needs_steps = False
    #: The broadcasts, uploads and states that are laid out like the parameters, and so are sharded like them.
    parameter_shaped: tuple[str, ...] = ("parameters",)

    #: Set before any method is called.
    job: Job
    #: Whether the master is blind to single clients: to `server.sizes`, and to each one's figures in `updates`. It is
    #: set along with `job`.
    sees_only_sums = False
    _layout: Callable[[], Layout]

    @property
    def layout(self) -> Layout:
        """The model's flat layout. On the master, its first use builds the model."""
        return self._layout()

    @classmethod
    def adapt_task(cls, task: Task, job: Job) -> Task:
        """The task to run in place of the job's own, wherever that is built. A baseline gives it other data."""
        return task

    def check(self, job: Job) -> None:
        """Raise `InputError` for settings that have no meaning with this algorithm."""

    @sliceable
    def uploads(self) -> dict[str, Upload]:
        """What `upload` gives, by name."""
        layout = self.layout
        return {
            role: Upload(layout.sizes[role], "max" if role == "counters" else "mean", layout.dtype(role))
            for role in SEGMENTS
            if layout.sizes[role]
        }

    # On the master

    def start(self, server: Server) -> None:
        """Fill `server.state` before round 1. A resumed run gets its state back instead."""
        server.state.update({role: flat.cpu() for role, flat in server.model().weights().items()})

    def select(self, server: Server, count: int) -> Sequence[str]:
        """The round's cohort. `count` is what `clients_per_round` asks for.

        A client that is named several times trains once, and counts that often in every mean but once in other uploads.
        """
        return server.sample(count)

    def broadcast(self, server: Server) -> Tensors:
        """What each worker receives once in the round. It must define the global model for `load`."""
        return {role: server.state[role] for role in SEGMENTS if role in server.state}

    def update(self, server: Server, updates: Updates) -> None:
        """Make the next global model. Not called for a round in which no client counts."""
        server.step(updates["parameters"])
        update_buffers(server, updates)

    def recount_states(self, server: Server, states: Iterable[tuple[str, Tensors]] | None, clients_left: bool) -> None:
        """Mend any sum of the clients' states in `server.state`. Called after a resume, and when clients have left.

        `states` has each remaining client's id and state. It is None if the states are at the sites.
        """

    # Wherever the model runs

    @sliceable
    def load(self, model: FlatModel, message: Tensors) -> None:
        """Make `model` the global model: before each client, and before it is evaluated or saved.

        It may set trainable parameters and buffers alone, to values that follow from `message` alone. Anything
        else is refused, since the saved model would not be the one that was scored.
        """
        model.load(message)

    def personalize(self, model: FlatModel, state: Tensors) -> None:
        """Turn the global model into the one that a client is evaluated with and exported as, given its state."""

    # On a worker

    @sliceable
    def train(self, client: Client) -> None:
        """Take the client's local steps."""
        corrector = self._new_corrector(client) if has_correction(self) else None
        for batch in client.batches():
            self.step(client, batch)
        if corrector:
            if client.steps and not corrector.applied:
                _warn_of_unused_correction(type(self).__name__)
            self.after_corrected_steps(client, corrector.correction)

    @sliceable
    def step(self, client: Client, batch: Any) -> None:
        """Take one local step."""
        if isinstance(client.optimizer, torch.optim.LBFGS):
            client.optimizer.step(lambda: self.gradient(client, batch))
        else:
            self.gradient(client, batch)
            optimizers.step(client.optimizer)

    @sliceable
    def gradient(self, client: Client, batch: Any) -> Tensor:
        """Leave in each parameter's `grad` what the optimizer should step on, and give the loss."""
        loss = client.backward(batch)
        self.apply_correction(client)
        return loss

    @sliceable
    def extra_loss(self, client: Client, batch: Any, output: Any) -> Tensor | float:
        """A mean to add to the task's loss. The reported loss leaves it out.

        `batch` is as the task's `forward` got it, and `output` as that gave it.
        """
        return 0.0

    @sliceable
    def gradient_correction(self, client: Client) -> Correction:
        """What to add to each of the client's gradients in this round. Unlike `gradient`, it works in lockstep too.

        It is called before the client's first step, and in lockstep perhaps more than once. So it may add tensors to
        `client.state`, but must change none in place.
        """
        return Correction()

    @sliceable
    def after_corrected_steps(self, client: Client, correction: Correction) -> None:
        """Called after the client's last step, with its correction, whose `sums` are complete by now."""

    def apply_correction(self, client: Client) -> None:
        """Correct the present gradients. Call it from a `gradient` of your own that does not call the base class's."""
        if has_correction(self):
            corrector = client.scratch.get(_CORRECTOR) or self._new_corrector(client)
            corrector.apply()

    def _new_corrector(self, client: Client) -> Corrector:
        corrector = Corrector(self.gradient_correction(client), client.model, client.message)
        client.scratch[_CORRECTOR] = corrector
        return corrector

    @sliceable
    def upload(self, client: Client) -> Tensors:
        """What the trained client sends. Under "parameters" is its delta: global minus local."""
        return client.model.changes(client.message)


def update_buffers(server: Server, updates: Updates) -> None:
    """What FedAvg does beside its step."""
    if "buffers" in server.state:
        old = server.state["buffers"]
        mean = updates["buffers"]
        # A buffer that no client has changed keeps its exact bits, even if it is not finite.
        server.state["buffers"] = torch.where(mean == sendable(old), old, mean)
    if "counters" in server.state:
        server.state["counters"] = updates["counters"].clone()


def replaces(algorithm: Algorithm, *methods: str) -> str | None:
    """The first of these methods that the algorithm overrides."""
    return next((name for name in methods if getattr(type(algorithm), name) is not getattr(Algorithm, name)), None)


def adapts_task(kind: type[Algorithm]) -> bool:
    return inspect.getattr_static(kind, "adapt_task") is not vars(Algorithm)["adapt_task"]


def has_correction(algorithm: Algorithm) -> bool:
    kind = type(algorithm)
    states_one = kind.gradient_correction is not Algorithm.gradient_correction
    return states_one or kind.after_corrected_steps is not Algorithm.after_corrected_steps


@cache
def _warn_of_unused_correction(algorithm: str) -> None:
    log.warning(
        "%s has a gradient_correction(), which its own step() or gradient() leaves out. To apply it, call "
        "super().gradient(client, batch), or self.apply_correction(client) after client.backward(batch)",
        algorithm,
    )


def has_own_load(algorithm: Algorithm) -> bool:
    """Whether its `load` is a user's."""
    return not is_built_in(type(algorithm).load)


def check_load(algorithm: Algorithm, model: FlatModel, message: Tensors) -> None:
    """Call it before a broadcast is first loaded. It raises if the saved model would not be the one that is scored."""
    if has_own_load(algorithm):
        with user_code("the algorithm's load()"):
            load_checked(model, lambda: algorithm.load(model, message))
