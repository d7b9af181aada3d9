"""What the master and the sites must agree on, when the sites add client-level privacy's noise under the masks."""

from typing import Annotated

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from fedloom.aggregation import adaptive_clip
from fedloom.config.training import AdaptiveClip, Privacy
from fedloom.privacy import skellam
from fedloom.privacy.poisson import LARGEST_MEAN
from fedloom.secure.figures import Misfit, Unmasked
from fedloom.secure.messages import SCALE, SITES, Slot, Terms

#: The one figure beside the deltas: how many clients a site was given. The master knows each site's number.
CLIENTS = "clients"
SLOTS = {CLIENTS: Slot(format="whole")}


class Clipping(BaseModel):
    """It travels with a round's work. Whatever its values are, the noise covers what a client then adds."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    bound: Annotated[float, Field(gt=0)]
    #: The round's clients at all sites.
    cohort: Annotated[int, Field(ge=1, le=1 << 30)]


class RoundNoise:
    """The noise of one round's sum of deltas, each of which has `size` values."""

    def __init__(self, settings: Privacy, clipping: Clipping, size: int) -> None:
        self._cohort = clipping.cohort
        #: The sum ends with the clients' votes.
        self.words = size + 1
        noise = skellam.noise_of(settings)
        notional = settings.cohort or clipping.cohort  # only a simulation has one of its own
        self._noise = noise * (clipping.cohort / notional)
        self.bound = settings.bound
        #: The size of a client's vote, at which the sum's noise is what an adaptive clip wants on the votes.
        self.vote = 0.0
        if isinstance(settings.clip, AdaptiveClip):
            self.bound = clipping.bound
            self.vote = noise / (2 * adaptive_clip.split_noise(noise, notional).votes)

    def settled(self, sites: int, fewest: int) -> dict[str, list[float]]:
        """On the master: the scale for a sum of at most so many sites, of which the `fewest` give the whole noise."""
        scale = skellam.finest_scale(self._noise, self.words, self._cohort, sites, fewest)
        return {SCALE: [float(scale)]}

    def share(self, terms: Terms) -> tuple[int, int]:
        """At a site: the scale, and the mean of its Poisson draws.

        All sites must take the scale that they have signed, since a share at a coarser one would hide nothing.
        """
        if terms.slots.keys() != {CLIENTS, SITES} or terms.settled not in [{SCALE: [one]} for one in skellam.SCALES]:
            raise Misfit("the master's terms are not those of a sum with noise")
        scale = int(terms.settled[SCALE][0])
        mean = skellam.poisson_mean(self._noise, scale, self.words, terms.fewest)
        if mean > LARGEST_MEAN:
            raise Misfit("the master's scale is too fine for the noise")
        return scale, mean

    def read(self, opened: Unmasked, dtype: torch.dtype) -> tuple[Tensor, float]:
        """On the master: the clients' mean delta, and for an adaptive clip the share of them within the bound."""
        [clients] = opened.wholes(CLIENTS)
        step = 2.0 ** -opened.terms.settled[SCALE][0] / clients
        sums = torch.from_numpy(opened.values)
        delta = sums[:-1].to(torch.promote_types(dtype, torch.float32))
        delta *= step * self.bound / skellam.delta_part(self.vote)
        share = 0.5 + int(sums[-1]) * step / (2 * self.vote) if self.vote else 0.5
        return delta.to(dtype), share
