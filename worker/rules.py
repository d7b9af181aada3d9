"""Site rules: what a site checks, changes or writes down around its executor's work."""

from collections.abc import Sequence
from typing import Any

from fedloom.model.tensors import Tensors
from fedloom.privacy.releases import Declaration
from fedloom.protos import control_pb2 as pb
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.work import ClientOutput, MasterProxy, PreparedClient, WorkOutput


class SiteRule:
    """A rule overrides the hooks that it needs, and refuses by raising. Its constructor checks the job and the data.

    The hooks are in the order in which they run. The executor calls them, and the door the last two. One hook runs on
    every rule before the next, and no rule calls another. Under masks, the executor does a site's work in several
    pieces, and the door releases their sum.
    """

    #: Whether the test data must be scored as a whole. Otherwise each shard has figures of its own.
    needs_whole_test = False
    #: Whether the loss of each step goes to the site's own log, and not to the master.
    keeps_progress = False

    def start(self, tensors: Tensors) -> None:
        """See the tensors of the job's starting model."""

    def receive_model(self, broadcast: Tensors) -> None:
        """See each version that the master sends. The rule must keep no reference to it."""

    def check_work(self, work: pb.Work) -> None:
        """Refuse a piece of work before any of it is done."""

    def begin_work(self, work: pb.Work, master: MasterProxy) -> MasterProxy:
        """Every rule has accepted the work. Gives the master as the work may talk to it."""
        return master

    def skips_batch(self, batch_plan: BatchPlan, skipped: int) -> bool:
        """Whether the client must begin its round one batch later. It has skipped so many already."""
        return False

    def filter_data(self, data: Any, batch_plan: BatchPlan) -> Any:
        """The data that the client may train on in this round. It must have the same length."""
        return data

    def before_training(self, prepared: PreparedClient) -> None:
        """Refuse a client's training, or pay for it."""

    def after_training(self, prepared: PreparedClient) -> None:
        """Refuse what a client has trained."""

    def accepts(self, prepared: PreparedClient, output: ClientOutput) -> bool:
        """False has the client train again. The rule may add to the output's state.

        A job that takes only the mean of its clients' deltas has no output for each client, and skips this hook.
        """
        return True

    def record(self, work: pb.Work, output: WorkOutput) -> None:
        """See the work's output, before any rule has changed it."""

    def release(self, work: pb.Work, output: WorkOutput) -> WorkOutput:
        """The output as the master may have it, before any masks. A rule that has paid for its noise marks it so."""
        return output

    def audit(self, work: pb.Work, leaving: Sequence[Declaration]) -> None:
        """These releases have passed the door, and are about to leave."""
