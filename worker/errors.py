"""What a master may hear of an error whose text, which can quote the data, stays at the worker."""

import builtins
import logging
import re
import secrets

_KINDS = {name for name, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, Exception)}

log = logging.getLogger("fedloom")


def log_error(text: str, bad_input: bool = False) -> tuple[str, str]:
    """Log an error's text under a new reference. Gives the kind of error and that reference."""
    reference = secrets.token_hex(4)
    log.error("%s: %s", reference, text)
    if "out of memory" in text:
        return "MemoryError", reference
    if bad_input:
        return "InputError", reference
    # Only the names of Python's own exceptions pass, so that no data in the text can.
    kinds = [word for word in re.findall(r"(?m)^(\w+)(?::|$)", text) if word in _KINDS]
    return (kinds[-1] if kinds else "an error"), reference


def withheld(text: str, bad_input: bool = False) -> str:
    """Log an error's text, and give the words that go to the master in its place."""
    _, reference = log_error(text, bad_input)  # its kind can follow from one example too
    return f"an error, whose text stays at the worker. Its own output has it under the reference {reference}."
