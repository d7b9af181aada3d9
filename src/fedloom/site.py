"""A site, as its master knows it. Imports no torch."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Site:
    """A set of clients. Workers that announce the same ids are its replicas."""

    digest: str
    ids: list[str]
    #: The sizes of a few of its clients, to tell replicas from namesakes. -1 stands for one that could not be read.
    sizes: dict[str, int]
    #: The first round that may sample it. None until it has entered.
    since: int | None = None
    #: Whether one of its workers has been let in. A refused worker must not leave a site to wait for.
    admitted: bool = False
    #: How many of its workers are connected, or still joining.
    workers: int = 0
    #: Digests of its examples, by what they leave out. They are not stored, so a run can resume on mended data.
    data: dict[str, set[str]] = field(default_factory=dict)

    @property
    def party(self) -> str:
        """In a federation: its name."""
        return self.ids[0].partition("/")[0]
