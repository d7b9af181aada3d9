"""Settings that gRPC, gloo and NCCL take only from the environment."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the variables only for the block, since a task may use the same libraries in its own way."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def confine_nccl_errors() -> None:
    """Call it before any NCCL group is made, since a group reads its variables then.

    When the watchdog of any group sees an error, the monitor of the process's first group writes a dump, and ends the
    process eight minutes later. A link that breaks must cost no more than that link.
    """
    os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"


def outlive_nccl_peers() -> None:
    """Keep a lost NCCL peer from ending this process. Call it before a link's group is made.

    These values overrule torchrun's and the user's.
    """
    confine_nccl_errors()
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # or the watchdog answers a lost peer by ending the process
    os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"  # or the monitor does, when that peer has stalled the watchdog
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "0"  # or a waiting thread frees the communicator while `abort` does
