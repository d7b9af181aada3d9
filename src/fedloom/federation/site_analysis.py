"""An analysis at a federation's site, which takes the master for a liar, and the site's copy of the result.

The master chooses each question. So the site counts them, has the analysis judge each answer before it leaves, and
notices when two analyses would differ in a few rows.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fedloom.analysis import Analysis, SiteLimits, Sums
from fedloom.config.job import Job
from fedloom.config.protections import Protections
from fedloom.errors import InputError, user_code
from fedloom.federation import intake, policy
from fedloom.federation.allowance import ANALYSIS
from fedloom.federation.egress import EgressFilter
from fedloom.federation.new_rows import NewRows
from fedloom.federation.pinned import Meter
from fedloom.federation.policy import NeedsApproval, SiteSettings
from fedloom.federation.quiet import for_site
from fedloom.federation.site_rules import ReleaseAudit
from fedloom.federation.site_setup import approved_settings
from fedloom.privacy.releases import declare
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.secure.client import SecAggClient
from fedloom.secure.figures import LEVELS
from fedloom.system.files import read_sealed, write_sealed, writing
from fedloom.tasks.tabular import Csv
from fedloom.transport.channel import Channel
from fedloom.worker.analysis import AnalysisSite, PreparedClients
from fedloom.worker.door import Door
from fedloom.worker.job import Workload


def _selection_of(clients: PreparedClients) -> str:
    """A digest of which rows are in the sums. A table's are named by their files, however a job deals them out."""
    task = clients.workload.task
    masks: Mapping[Any, np.ndarray] = {client: clients.used(client) for client in clients.by_id}
    person = None
    if isinstance(task, Csv) and not task.makes_its_own_data:
        masks = task.rows_by_file(masks)
        person = task.person_column  # rows of nobody are dropped before they get a place
    rows = {str(part): [len(mask), np.flatnonzero(~mask).tolist()] for part, mask in masks.items()}
    return hashlib.sha256(json.dumps([rows, person], sort_keys=True).encode()).hexdigest()


class FederationAnalysisSite(AnalysisSite):
    def __init__(
        self,
        egress: EgressFilter,
        settings: SiteSettings,
        masker: SecAggClient,
        reading: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`reading` gives this job its turn at the site's records."""
        super().__init__()
        self._egress = egress
        self._settings = settings
        self._masker = masker
        self._reading = reading
        self._meter = Meter(egress)
        self._has_masks = Protections.of(egress.job.offer().job).masks
        self.min_examples = settings.policy.min_examples
        # A secure sum cannot tell the master of a higher minimum, so the site then judges its own counts.
        self._limits = SiteLimits(self.min_examples, self._has_masks and self.min_examples < LEVELS)

    def prepare(self, own: Program, welcome: pb.Welcome) -> PreparedClients:
        assert own.analysis is not None
        analysis = own.analysis.build()
        egress = self._egress
        own = for_site(own, self._settings.policy)
        settings = approved_settings(welcome.settings, own, egress.job.offer(), egress)
        with self._reading():
            new_rows = NewRows(egress, self._settings)
            clients = PreparedClients(analysis, new_rows.applied_to(own), settings, run=welcome.run)
            workload = clients.workload
            with user_code("the analysis's objection_to_data()"):
                self._refuse_for(analysis.objection_to_data(list(clients.by_id.values()), self._limits))
            examples = clients.count_examples()
            if examples < self.min_examples:
                self._refuse_for(f"the sums would come from fewer than {self.min_examples} examples")
            selection = _selection_of(clients)
            for name in policy.data_of(egress.job.offer().job):
                self._check_difference(name, selection, examples)
            new_rows.commit(lambda: {client: len(workload.data(client)) for client in workload.ids})
        return clients

    def _refuse_for(self, objection: str | None) -> None:
        if objection:
            raise self._egress.refuse(f"policy.min_examples: {objection}")

    def _check_difference(self, name: str, selection: str, examples: int) -> None:
        """A further column with a few gaps would leave those rows out, and two analyses' difference would show them.

        Masks are no help, since the other sites' parts may cancel. Equal counts are none either, since each of two
        columns may have its gap in another row.
        """
        job = self._egress.job
        path = intake.record_path(job.site.folder, self._settings, name, "analysed")
        try:
            record = read_sealed(path)
            counts = set(record["examples"])
            selections = set(record.get("selections", ()))
        except FileNotFoundError:
            counts = set()
            selections = set()
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path}, the record of the site's analyses, is damaged. Restore or delete it.") from None
        if selection in selections and examples in counts:
            return
        is_close = any(max(abs(examples - other), 1) < self.min_examples for other in counts)
        if is_close and not job.decided:
            raise self._egress.refuse(
                f"policy.min_examples: the analysis may differ from an earlier one in fewer than {self.min_examples} "
                "rows, which the difference of their sums would show. A person at the site must approve this job.",
                NeedsApproval,
            )
        with writing(path.parent):
            path.parent.mkdir(mode=0o700, exist_ok=True)
        write_sealed(path, {"examples": sorted({*counts, examples}), "selections": sorted({*selections, selection})})

    def check_sums(self, analysis: Analysis, work: pb.Work, sums: Sums) -> None:
        with user_code("the analysis's objection_to_sums()"):
            self._refuse_for(analysis.objection_to_sums(sums, self._limits))
        if not self._has_masks:  # `PinnedClient` counts what it holds
            request = json.dumps([work.step.hex(), self._egress.data_edition])
            self._meter.charge(ANALYSIS, work.round, hashlib.sha256(request.encode()).digest())

    def door(self, job: Job) -> Door:
        return Door(declare(job, self._egress.job.offer().stats), [ReleaseAudit(self._egress)])

    def announced(self, own: Program, workload: Workload, channel: Channel) -> tuple[list[str], list[str]]:
        """All clients as one, so that the site tells no id."""
        return [f"{self._egress.name}/all"], []

    def maskers(self, own: Program, workload: Workload, channel: Channel) -> list[SecAggClient]:
        self._masker.forget()
        return [self._masker]
