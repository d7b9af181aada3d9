"""Which missing work is news. A site that stays lost would otherwise get a warning in every round."""

from fedloom.aggregation.work import Sum, Work


class Absences:
    def __init__(self) -> None:
        #: The digests of the sites that have missed work, and have given no result since.
        self._silent: set[str] = set()

    def news(self, total: Sum) -> list[Work]:
        """Call it with each round's sum. Gives its missing work, apart from that of sites which were silent before."""
        answered = {result.work.site.digest for result in total.results}
        self._silent -= answered
        news = [work for work in total.missing if work.site.digest not in self._silent]
        self._silent |= {work.site.digest for work in total.missing} - answered
        return news
