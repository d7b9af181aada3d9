"""Buffered rounds under secure sums: the master sees no single delta, so each site discounts its own by its age."""

from collections.abc import Callable, Mapping

import numpy as np

from fedloom.aggregation import part
from fedloom.aggregation.transforms.discount import Discount
from fedloom.model.tensors import Tensors
from fedloom.plan import Plan
from fedloom.secure.client import Encoder
from fedloom.secure.figures import Misfit
from fedloom.secure.messages import DELTA, Terms


def discount_in(plan: Plan, began: int, terms: Terms) -> float:
    """The factor, in the sum with these terms, of a delta on the version of the round `began`."""
    age = terms.round - began
    limit = plan.buffering.max_staleness if plan.buffering else None
    if age > (plan.job.rounds if limit is None else limit):  # or the master could silence all sites but one
        raise Misfit(f"the master calls the site's update {age} rounds old, which the job does not allow")
    return next((one.factor(age) for one in plan.transforms if isinstance(one, Discount)), 1.0)


def discounted(
    encoders_of: Callable[[Tensors], Mapping[str, Encoder]], upload: Tensors, discount: Callable[[Terms], float]
) -> Encoder:
    """The encoder of the delta's sum. The scale's sum needs no discount, which makes no value larger."""

    def encode(terms: Terms) -> np.ndarray:
        factor = discount(terms)
        tensors = upload
        if factor != 1 and part.DELTA in upload:
            tensors = upload | {part.DELTA: upload[part.DELTA] * factor}
        return encoders_of(tensors)[DELTA](terms)

    return encode
