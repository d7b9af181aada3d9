"""What a job promises to keep from the master. A worker or a site can tell this without running any of its code."""

from dataclasses import dataclass
from typing import Self

from fedloom.config.job import Job
from fedloom.config.training import Privacy
from fedloom.errors import InputError


@dataclass(frozen=True)
class Protections:
    #: Whether figures leave a site under masks, which cancel only in a sum over several sites.
    masks: bool
    #: Whether the figures of evaluation leave openly all the same, since the job wants each client's.
    open_figures: bool
    #: The terms of the noise that a site itself adds to each step. Noise that the master adds hides nothing from it.
    noise_at_site: Privacy | None
    #: The terms of client-level privacy under masks, whose noise the sites add in shares. A simulation has them too.
    noise_in_shares: Privacy | None
    #: The patterns of the tensors that are never uploaded.
    kept_tensors: tuple[str, ...]
    #: Whether the job's keys give each client a model of its own. An algorithm can do so too.
    has_own_models: bool
    #: Whether the job itself says that clients' state stays at the site. A default is no promise.
    keeps_state: bool

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(
            masks=job.secure,
            open_figures=job.secure and job.eval.per_client,
            noise_at_site=job.privacy if job.protects_examples() else None,
            noise_in_shares=job.privacy if job.secure and job.protects_clients() else None,
            kept_tensors=job.client.local,
            has_own_models=bool(job.client.local) or job.eval.finetune is not None,
            keeps_state=job.client.state_at == "site",
        )


def hides_data_from_master(job: Job) -> bool:
    """Whether the master must learn nothing of single examples, not even from an error's text or a checksum."""
    return job.secure or job.protects_examples()


def counts_persons(job: Job) -> bool:
    """Whether a client's size is its number of persons."""
    return job.privacy is not None and job.privacy.unit == "person"


def check_protections(own: Job, agreed: Job) -> None:
    """Refuse a master's job that protects less than the worker's `own` job asks."""
    wanted = own.privacy
    given = agreed.privacy
    if wanted and given and not wanted.rounds:  # the master fills in privacy.rounds
        wanted = wanted.model_copy(update={"rounds": given.rounds})
    if wanted and given and given.is_simulated and not wanted.is_simulated:
        raise InputError(
            "this worker's job has privacy, but the master's has privacy.seed, and so is a simulation that protects "
            "nobody. Remove privacy.seed there."
        )
    if wanted and wanted != given:
        raise InputError(
            f"this worker's job has privacy ({own.privacy}), but the master's has {given}. "
            "Only the master can provide it, so set it there."
        )
    if own.secure and not agreed.secure:
        raise InputError(
            "this worker's job has server.aggregate: secure, but the master's would see its updates. Set the same "
            "there, or remove it here."
        )
    if own.secure and agreed.eval.per_client and not own.eval.per_client:
        raise InputError(
            "this worker's job has server.aggregate: secure, but under the master's eval.per_client, each client's "
            "figures would leave with no mask. Remove it there, or accept that by setting it here too."
        )
    if agreed.attack and not own.attack:
        raise InputError(
            "the master's job has an attack, which would corrupt this worker's data or updates. If this is a "
            "simulation, set attack here too."
        )
    shared = set(own.client.local) - set(agreed.client.local)
    if shared:
        raise InputError(
            f"this worker's job keeps {min(shared)!r} in client.local, but the master's would have it uploaded. "
            "Set the same there, or remove it here."
        )
