"""Named places at which a test can kill, pause or disturb a process. With no listener, they do nothing."""

from collections.abc import Callable

#: Each is called with a point's name, and with what the point tells of its surroundings.
listeners: list[Callable[..., None]] = []


def fault_point(name: str, **surroundings: object) -> None:
    for listener in listeners:
        listener(name, **surroundings)
