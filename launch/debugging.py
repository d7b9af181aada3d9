"""Letting a post-mortem debugger start in the user's own frame."""

import sysconfig
import traceback
from types import FrameType, TracebackType

from fedloom.config.code import is_installed
from fedloom.errors import FedloomError


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("fedloom.")


def _is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not (_is_ours(frame) or is_installed(file) or file.startswith((sysconfig.get_path("stdlib"), "<frozen")))


def _steps(error: BaseException) -> list[TracebackType]:
    steps, step = [], error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    return steps


def from_users_frame(error: FedloomError) -> FedloomError:
    """The error with the traceback of its cause, up to the last frame that is the user's.

    A debugger starts in a traceback's last frame, which would be the one where fedloom words the message.
    """
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    # Errors of fedloom's own kinds come last. Most only word another, but the user may raise them too.
    for steps in map(_steps, sorted(causes, key=lambda cause: isinstance(cause, FedloomError))):
        users = [at for at, step in enumerate(steps) if _is_users(step.tb_frame)]
        if users and any(_is_ours(step.tb_frame) for step in steps[: users[-1]]):  # or it came before the run
            cut = None
            for step in reversed(steps[: users[-1] + 1]):
                cut = TracebackType(cut, step.tb_frame, step.tb_lasti, step.tb_lineno)
            return error.with_traceback(cut)
    return error


def under_debugger() -> bool:
    """Whether pdb or IPython runs this program. After `continue`, pdb leaves no trace function to tell by."""
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(None)}
    return not packages.isdisjoint({"bdb", "IPython"})
