"""The parts of an executor at a federation's site, which takes the master for a liar."""

import json
from collections.abc import Mapping
from functools import partial

from fedloom.config.jobfile import flatten, load_job
from fedloom.errors import user_code
from fedloom.evaluation.evaluator import Evaluator
from fedloom.federation import budget, policy
from fedloom.federation.egress import EgressFilter
from fedloom.federation.growth import sizes_of
from fedloom.federation.new_rows import NewRows
from fedloom.federation.offer import Offer, binding, code_sections
from fedloom.federation.pinned import counting_rules
from fedloom.federation.policy import SiteSettings
from fedloom.federation.pseudonyms import Pseudonyms
from fedloom.federation.quiet import for_site
from fedloom.federation.rare_values import RareValues
from fedloom.federation.same_data import refuse_repeats
from fedloom.federation.site_rules import ApprovedWork, MinExamples, ReleaseAudit, SiteRecord, SmallCells
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import strict
from fedloom.worker.job import Workload
from fedloom.worker.rules import SiteRule
from fedloom.worker.trainers.private import PrivateTrainer
from fedloom.worker.trainers.serial import Trainer


def check_paths(program: Program, offer: Offer, egress: EgressFilter) -> None:
    """Now that the classes are imported, their annotations tell every key that is a path."""
    for component in program.components:
        asked = getattr(offer.job, component.section).options
        built_in = component.source is None
        for key in sorted(component.path_keys):
            unused = component.options[key] is None and not (built_in and key == "data")
            is_included = not built_in and offer.names_own_files(asked.get(key))
            if not (unused or is_included or policy.is_named(asked.get(key))):
                raise egress.refuse(str(policy.unnamed(f"{component.section}.{key}")))
    refuse_repeats(offer.job, egress)


def approved_settings(sent: str, own: Program, offer: Offer, egress: EgressFilter) -> str:
    """The master's settings, if they are the approved ones."""
    theirs = json.loads(sent)
    if not isinstance(theirs, dict):  # `load_job` would take a text for the path of a file here
        raise egress.refuse("approval: the master's settings are no job")
    both = (binding(job.plain()) for job in (load_job(theirs).job, offer.job))
    code = code_sections(offer.job)
    found, approved = (flatten({key: value for key, value in one.items() if key not in code}) for one in both)
    changed = [key for key in found | approved if found.get(key) != approved.get(key)]
    for section in code:
        offered = offer.settings[section] | {"name": getattr(own, section).portable()["name"]}
        differing = (key for key, value in theirs[section].items() if strict(offered.get(key)) != strict(value))
        changed += [f"{section}.{key}" for key in differing if not policy.names_in(offered.get(key))]
    if changed:
        raise egress.refuse(f"approval: the master's {changed[0]:.80} is not the one that was approved")
    return json.dumps(theirs | {"algorithm": own.algorithm.portable()})


class FederationSite:
    """Give it to `open_executor` as its `site`, with the approved job as `own`.

    Each rank of a sharded worker has one, so that all ranks choose the same batches and data. Only rank 0 `leads`,
    and writes the site's record.
    """

    opens_first = True  # new clients get their pseudonyms on opening

    def __init__(self, egress: EgressFilter, settings: SiteSettings, leads: bool = True) -> None:
        self._egress = egress
        self._settings = settings
        self._leads = leads
        self.may_try_real_examples = not settings.policy.privacy_key

    def workload(self, own: Program, settings: str, index: int, run: str) -> Workload:
        """The approved job, with the clients under their pseudonyms."""
        own = for_site(own, self._settings.policy)
        settings = approved_settings(settings, own, self._egress.job.offer(), self._egress)
        self._pseudonyms = Pseudonyms(self._egress.job, run)
        self._new_rows = NewRows(self._egress, self._settings)
        workload = Workload(self._new_rows.applied_to(own), settings, 0, run)
        workload.rename_clients(self._pseudonyms.assign("clients", workload.ids))
        return workload

    def rules(self, own: Program, index: int, trainer: Trainer) -> list[SiteRule]:
        egress = self._egress
        workload = trainer.workload
        minimum = self._settings.policy.min_examples
        approved = ApprovedWork(workload, trainer.plan, egress)
        with user_code("counting the examples"):
            enough = MinExamples(workload, trainer.plan, egress, minimum)
            if pb.Work.TEST in approved.kinds:
                self._rename_test_clients(trainer.evaluator)
                for data in (trainer.evaluator.test_data, *trainer.evaluator.test_sets.values()):
                    enough.check_test_data(data)
        rules: list[SiteRule] = [approved, enough, ReleaseAudit(egress)]

        if isinstance(trainer, PrivateTrainer):
            # Rare columns are not blanked under DP-SGD. Whether a column is rare depends on all of a client's rows, so
            # one row could change the gradients of many others, and the noise covers only that row's own gradient.
            # The noise hides a rare value as it hides any other, also in the columns' sums.
            rules += budget.privacy_rules(own, trainer, egress, self._settings)
        else:
            rules.append(RareValues(workload, minimum))
            rules.append(SmallCells(workload, minimum))
        if self._leads:
            rules += [SiteRecord(workload, egress, self._pseudonyms), *counting_rules(egress, trainer.plan)]
            self._new_rows.commit(partial(sizes_of, workload))
        return rules

    def _rename_test_clients(self, evaluator: Evaluator) -> None:
        data = evaluator.test_data
        if isinstance(data, Mapping):
            keys = {str(key): key for key in data}
            pseudonyms = self._pseudonyms.assign("test", sorted(keys))
            evaluator.test_data = {pseudonym: data[keys[id]] for pseudonym, id in pseudonyms.items()}
