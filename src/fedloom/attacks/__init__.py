"""Simulated bad clients, against which a robust rule is measured."""

from fedloom.attacks.attack import Attack
from fedloom.attacks.deltas import Alie, ScaleDelta, SignFlip
from fedloom.attacks.poisoning import Backdoor, LabelFlip
from fedloom.config.job import Job

_KINDS: dict[str, type[Attack]] = {
    "sign_flip": SignFlip,
    "scale": ScaleDelta,
    "alie": Alie,
    "label_flip": LabelFlip,
    "backdoor": Backdoor,
}


def attack_of(job: Job) -> Attack | None:
    return _KINDS[job.attack.name](job, job.attack) if job.attack else None
