"""The job's section for studies of robustness."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedloom.config.section import Index, Section

#: By attack, its own keys with their defaults.
_OWN_KEYS: dict[str, dict[str, float | None]] = {
    "scale": {"factor": 10.0},
    "alie": {"z": None},
    "backdoor": {"factor": 1.0, "target": 0, "poison": 0.5, "value": 1.0},
}


class AttackSettings(Section):
    name: Literal["sign_flip", "scale", "label_flip", "alie", "backdoor"]
    """The attack."""
    fraction: Annotated[float, Field(ge=0, le=1)]
    """The attackers' share of each site's clients."""
    factor: float | None = None
    """Multiplies their deltas: by default 10 for `scale`, and 1 for `backdoor`."""
    z: float | None = None
    """For `alie`: standard deviations, by default the paper's."""
    target: Index | None = None
    """For `backdoor`: its class, by default 0."""
    poison: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of an attacker's examples with the trigger, by default 0.5."""
    value: float | None = None
    """The trigger's value, by default 1."""

    @model_validator(mode="after")
    def _keys_fit_the_name(self) -> Self:
        own = _OWN_KEYS.get(self.name, {})
        for key in ("factor", "z", "target", "poison", "value"):
            if getattr(self, key) is None:
                self.__dict__[key] = own.get(key)
            elif key not in own:
                raise ValueError(f"{self.name} takes no {key}")
        return self
