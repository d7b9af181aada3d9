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
    steps = []
    step = error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    return steps


def _causes(error: BaseException) -> list[BaseException]:
    """The error, its cause, the cause of that, and so on."""
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    return causes


def from_users_frame(error: FedloomError) -> FedloomError:
    """The error with the traceback of its cause, up to the last frame that is the user's.

    A debugger starts in a traceback's last frame, which would be the one where fedloom words the message.
    """
    # Errors of fedloom's own kinds come last. Most only reword another error, but the user may raise them too.
    for cause in sorted(_causes(error), key=lambda cause: isinstance(cause, FedloomError)):
        steps = _steps(cause)
        while steps and not _is_users(steps[-1].tb_frame):
            steps.pop()
        if any(_is_ours(step.tb_frame) for step in steps):  # otherwise it was raised before the run
            shortened = None
            for step in reversed(steps):
                shortened = TracebackType(shortened, step.tb_frame, step.tb_lasti, step.tb_lineno)
            return error.with_traceback(shortened)
    return error


def under_debugger() -> bool:
    """Whether pdb or IPython runs this program. After `continue`, pdb leaves no trace function to tell by."""
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(None)}
    return not packages.isdisjoint({"bdb", "IPython"})
