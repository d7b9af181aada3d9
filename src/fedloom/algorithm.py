"""The interface of every federated algorithm, and the objects that its methods receive. The base class is FedAvg.

An algorithm gives the same bits for any number of workers, and after any crash, if it follows these rules:

- What must outlast a round is a named tensor in `server.state` or in `client.state`.
- `server.state` changes only in `start`, `update` and `recount_states`.
- `client.message` is only read.

It may keep any tensor that it is handed, but `server.step` changes `server.state["parameters"]` in place.
"""

import inspect
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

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
from fedloom.model.seeding import derive, sample, seed_all
from fedloom.model.tensors import Tensors, prefixed, under
from fedloom.task import Task, is_built_in

Method = TypeVar("Method", bound=Callable[..., Any])
#: The key in `client.scratch` under which a client's correction lasts from step to step.
_CORRECTOR = "fedloom.corrector"
#: In a checkpoint, this comes before the optimizer's state for each global model but the first.
_FURTHER_MODEL = re.compile(r"model (\d+)/")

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
    #: What `Algorithm.broadcast` sent, on the model's device, and over that what `Algorithm.message` sent to this
    #: client and what `Algorithm.choose` gave. Clients share its tensors: do not change them.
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
        """One batch for each local step, as the task's `forward` gets it. Seeds the step.

        Under `client.accumulate` it has all the step's examples, and `backward` takes them in parts.
        """

    def backward(self, batch: Any) -> Tensor:
        """Replace the gradients with this batch's, clipped if the job says so, and give its loss."""

    def loss(self, batch: Any) -> Tensor:
        """The batch's loss, with no gradients. The first pass over a batch is the one in the metrics."""

    def evaluate(self, weights: Tensors | None = None, data: Any = None) -> dict[str, float]:
        """The loss and the task's metrics, in eval mode. It counts no step, and leaves the model as it was.

        By default it scores the present weights on all the client's training data.
        """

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
    #: Which of `Algorithm.models` it has trained.
    model: int = 0


@dataclass
class Updates:
    """What the round's clients have given. `updates[name]` is the reduced upload of that name."""

    #: The clients that count, in a fixed order.
    clients: list[ClientResult]
    #: The reduced uploads by name. They are the algorithm's to keep, or to change in place.
    tensors: Tensors
    #: With `Algorithm.models`, `tensors` is empty. Each model that was trained has its clients and their uploads here.
    by_model: dict[int, "Updates"] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        if self.by_model and name not in self.tensors:
            raise InputError("an algorithm with models() needs an update() of its own, which reads updates.by_model.")
        return self.tensors[name]


class Choice(NamedTuple):
    """The model that a client trains and is scored with."""

    #: They go over those of the same names in `client.message`, from which `Algorithm.load` then makes the model.
    weights: Mapping[str, Tensor] = {}
    #: Its place in `Algorithm.models`.
    model: int = 0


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
        self._clients: Sequence[str] = ()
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
        #: By global model: its optimizer, or until its next step the optimizer's state from a checkpoint.
        self._optimizers: dict[int, Optimizer] = {}
        self._restored: dict[int, Tensors] = {}

    @property
    def clients(self) -> Sequence[str]:
        """The roster, sorted."""
        if not self._clients:
            raise InputError(
                "server.clients is not known in start(), since no worker has joined. Use it in any later method, and "
                "add what you keep for a client to server.state in update()."
            )
        return self._clients

    @clients.setter
    def clients(self, clients: Sequence[str]) -> None:
        self._clients = clients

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

    def step(self, delta: Tensor, model: int | None = None) -> None:
        """Step the server optimizer on `state["parameters"]`, with the flat `delta` as its gradient.

        That tensor may hold several models end to end. `model` then says which steps, with an optimizer of its own.
        """
        only_subtracts = self._prepare_step(model)
        flat = self._parameters_of(model)
        if only_subtracts and (delta.shape, delta.dtype) == (flat.shape, flat.dtype):
            with torch.set_grad_enabled(False):
                flat.sub_(delta)  # FedAvg, in one call for all tensors
            return
        layout = self._layout()
        optimizer = self._optimizers[model or 0]
        group = optimizer.param_groups[0]
        for parameter, view, gradient in zip(group["params"], layout.split(flat), layout.split(delta), strict=True):
            parameter.data = view
            parameter.grad = gradient
        optimizers.step(optimizer)
        for parameter in group["params"]:
            parameter.grad = None

    def _prepare_step(self, model: int | None = None) -> bool:
        """Set up the optimizer for this round. True if subtracting the delta would do all of its work."""
        self._stepped = True
        self._separate()
        flat = self._parameters_of(model)
        optimizer = self._optimizer_of(model or 0, flat)
        group = optimizer.param_groups[0]
        group["lr"] = optimizer.defaults["lr"] * self._job.server.schedule.factor(self.round)
        # If the parameters have moved, the optimizer's own step lets go of their old memory.
        has_moved = group["params"][0].data_ptr() != flat.data_ptr()
        return not has_moved and optimizers.only_subtracts(optimizer)

    def _parameters_of(self, model: int | None) -> Tensor:
        flat = self.state["parameters"]
        return flat if model is None else flat.view(-1, self._layout().sizes["parameters"])[model]

    def _optimizer_of(self, model: int, flat: Tensor) -> Optimizer:
        if model not in self._optimizers:
            layout = self._layout()
            parameters = [nn.Parameter(view) for view in layout.split(flat)]
            optimizer = self._optimizers[model] = optimizers.build(self._job.server.optimizer, parameters)
            optimizers.import_state(optimizer, layout.names(), self._restored.pop(model, {}))
        return self._optimizers[model]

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
        kept = dict(self._restored)
        for model, optimizer in self._optimizers.items():
            kept[model] = optimizers.export_state(optimizer, self._layout().names())
        snapshot = prefixed("state", self.state)
        for model, state in sorted(kept.items()):
            snapshot |= prefixed(f"optimizer/model {model}" if model else "optimizer", state)
        return snapshot

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        self.state = under("state", snapshot)
        self._optimizers = {}
        self._restored = {}
        for name, tensor in under("optimizer", snapshot).items():
            further = _FURTHER_MODEL.match(name)
            model, own_name = (int(further[1]), name[further.end() :]) if further else (0, name)
            self._restored.setdefault(model, {})[own_name] = tensor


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

    def models(self) -> Sequence[int]:
        """Override it to have several global models: the size of the upload "parameters" for each.

        `choose` says which of them a client trains, and each has its own reduced uploads in `updates.by_model`.
        """
        return [self.layout.sizes["parameters"]]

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

    def message(self, server: Server, client: str) -> Tensors:
        """Tensors for the client with this id alone. They take the place of those of the same names in the broadcast.

        It is called before the client trains and before its own model is scored, and must change nothing.
        """
        return {}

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

    def choose(self, client: Client) -> Choice:
        """The model that the client trains and is scored with, given its message, its state and its data.

        `client.model` is the global model at first, and any other may be loaded into it to try. After a round, a client
        is scored with its choice for the next one. What that call does to `client.state` is not kept.
        """
        return Choice()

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
        server.state["buffers"] = next_buffers(server.state["buffers"], updates["buffers"])
    if "counters" in server.state:
        server.state["counters"] = updates["counters"].clone()


def replaces(algorithm: Algorithm, *methods: str) -> str | None:
    """The first of these methods that the algorithm overrides."""
    return next((name for name in methods if getattr(type(algorithm), name) is not getattr(Algorithm, name)), None)


def next_buffers(old: Tensor, mean: Tensor) -> Tensor:
    """The clients' mean. A buffer that no client has changed keeps its exact bits, even if it is not finite."""
    return torch.where(mean == sendable(old), old, mean)


def message_for(algorithm: Algorithm, server: Server, client: str) -> Tensors:
    """The algorithm's `message`, which draws the same numbers whenever it is asked."""
    seed_all(derive(algorithm.job.seed, "message", server.round, client))
    with user_code(f"the algorithm's message() for the client {client!r}"):
        message = algorithm.message(server, client)
    if not isinstance(message, Mapping):
        raise InputError(f"the algorithm's message() gave a {type(message).__name__}. Give a dict of tensors, or {{}}.")
    check_tensors(message, "the algorithm's message")
    return dict(message)


def starts_clients_apart(algorithm: Algorithm) -> bool:
    """Whether a client may start from another model than the broadcast's."""
    return replaces(algorithm, "message", "choose") is not None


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
