"""The errors that a user sees as one message, each with its exit code."""

import difflib
import importlib
import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


class FedloomError(Exception):
    """The run failed."""

    exit_code = 1


class InputError(FedloomError, ValueError):
    """A bad job, file or argument. The message names the cause and the fix."""

    exit_code = 2


class UnskippableError(InputError):
    """An error that `round.on_error: skip` does not skip.

    Which client meets it may depend on what the worker did before, so leaving that client out would change the result.
    """


class StoppedError(FedloomError):
    """A signal stopped the run, and it can be resumed."""

    exit_code = 75


class Interrupted(SystemExit):
    """Raised by a signal's handler. It is no Exception, which an import or user code might swallow."""


class Finished(Exception):
    """Raised on the master, before a round changes anything, to end the run with the model as it is."""


def pack_error(error: FedloomError) -> bytes:
    """An error as one process reports it to another: the exit code, then the message."""
    return bytes([error.exit_code]) + str(error).encode(errors="backslashreplace")


def unpack_error(report: bytes, prefix: str = "") -> FedloomError:
    kinds = {InputError.exit_code: InputError, StoppedError.exit_code: StoppedError}
    kind = kinds.get(report[0], FedloomError)
    return kind(prefix + report[1:].decode(errors="replace"))


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that names the known word nearest to `word`, or else all of them."""
    choices = sorted(known)
    spellings = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(str(word).lower(), spellings, n=1, cutoff=0.6):
        return f"Did you mean '{spellings[nearest[0]]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "None is accepted here."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed. It comes with the '{extra}' extra: {how_to_install(extra)}"
        ) from None


def how_to_install(extra: str) -> str:
    in_image = os.environ.get("FEDLOOM_IMAGE_EXTRAS")  # set by docker/Dockerfile
    if in_image is None:
        return f"in a clone of fedloom, run pip install '.[{extra}]'"
    extras = ",".join(filter(None, [in_image, extra]))
    return f"build the image again, with --build-arg EXTRAS={extras}, or in compose with FEDLOOM_EXTRAS={extras}"


def user_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not fedloom's own."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_globals.get("__name__", "").startswith(("fedloom.", "contextlib")):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame or error.__traceback__)).rstrip()


def not_found(path: Path | str) -> str:
    """What to say of a task's path that does not exist."""
    advice = "Check the paths under 'task'"
    if Path(path).name.startswith("site:"):
        advice = "Only a federation's sites know such names. Use 'fedloom master --federation', or give the task a path"
    elif "*" in str(path):
        advice = "Patterns are not expanded: name the folder"
    return f"{path} does not exist. {advice}."


def explain(error: Exception | SystemExit, doing: str) -> FedloomError:
    """What to tell the user about an exception from their task or algorithm."""
    if isinstance(error, FedloomError):
        return error
    if isinstance(error, SystemExit):
        return FedloomError(f"{doing} called sys.exit(). Remove that call, or raise an error:\n{user_traceback(error)}")
    if isinstance(error, FileNotFoundError) and error.filename:
        return InputError(f"{doing}: {not_found(Path(error.filename))}")
    return FedloomError(f"{doing} failed:\n{user_traceback(error)}")


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    """Turn whatever the block raises into a `FedloomError`."""
    try:
        yield
    except (FedloomError, Finished, Interrupted):
        raise
    except (Exception, SystemExit) as error:
        raise explain(error, doing) from error
