"""A sample of clients for a secure sum. It has clients of every site, and each client has the same chance."""

import math
import random
from collections.abc import Sequence

from fedloom.model.seeding import derive, sample
from fedloom.site import Site


def sample_within(sites: Sequence[Site], count: int, seed: int) -> dict[Site, Sequence[str]]:
    """Each site gives its share of `count` clients, rounded up or down at random.

    The count grows until the smallest site's share is a whole client. To pick that site's clients more often than the
    others would bias the mean. And a site that added only zeros would count as one of the sum, yet hide nobody.
    """
    population = sum(len(site.ids) for site in sites)
    smallest = min(len(site.ids) for site in sites)
    count = min(max(count, math.ceil(population / smallest)), population)

    # Systematic sampling: one draw rounds all shares, so that they still add up to the count.
    remainder = int(random.Random(derive(seed, "shares")).random() * population)
    chosen: dict[Site, Sequence[str]] = {}
    for site in sorted(sites, key=lambda site: site.ids[0]):
        share, remainder = divmod(remainder + count * len(site.ids), population)
        chosen[site] = sample(site.ids, share, derive(seed, "within", site.ids[0]))
    return {site: chosen[site] for site in sites}
