"""Cures for the errors that torch raises when ordinary code meets a setting of the job or a default of `Task`."""

import re
import traceback
from pathlib import Path

from fedloom.config.job import Job
from fedloom.errors import FedloomError, InputError

#: Each cure is under a pattern of torch's message.
_UNDER_AUTOCAST = {
    r"unsafe to autocast": "Use binary_cross_entropy_with_logits",
    r"BFloat16|Half|Unsupported dtype|could not create a primitive": (
        "Call .float() on the tensors there, inside torch.autocast(device_type, enabled=False) if need be"
    ),
}
_CURES = {
    r"(?i)double.*(float|half)|(float|half).*double": "The data is float64 and the model is not. Call .float() on it",
    r"expected (scalar type|target dtype to be) Long": "Class labels must be int64. Call .long() on them",
    r"Target -?\d+ is out of bounds": "Labels must run from 0 to one less than the model's outputs, or be -100",
    r"0D or 1D target tensor expected": "Give each example one class label, or define loss() on the task",
    r"cross_entropy_loss\(\): argument": "The default loss takes two tensors. Define forward() or loss() on the task",
    r"backward through the graph a second time": "The model keeps a tensor from its last batch. Call .detach() on it",
    r"does not require grad and does not have a grad_fn": (
        "The loss depends on no trainable parameter. Look for .detach(), .item(), argmax or no_grad on its way"
    ),
    r"Can't call numpy\(\) on Tensor that requires grad": "Call .detach().cpu() before .numpy()",
    r"to be on the same device": "Keep the model's tensors in buffers, and give a batch object a to(device) method",
    r"No working C\+\+ compiler": "Install one, such as g++, or name it in CXX, or remove client.compile",
}


def _place(error: Exception) -> str:
    """The last line that is neither torch's nor fedloom's."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "fedloom"):
            return f" in {frame.f_code.co_qualname} ({Path(frame.f_code.co_filename).name}, line {line})"
    return ""


def cure_of(said: str) -> str | None:
    """The known cure for what an error of torch says."""
    return next((cure for words, cure in _CURES.items() if re.search(words, said)), None)


def advise(error: Exception, job: Job) -> None:
    """Raise an `InputError` in place of an error from a pass through the model, if its cure is known."""
    if isinstance(error, FedloomError) or not isinstance(error, RuntimeError | TypeError | IndexError):
        return
    said = str(error).strip().partition("\n")[0][:300]
    cures = list(_CURES.items())
    if job.client.autocast:
        for_autocast = [(words, f"{cure}, or remove client.autocast") for words, cure in _UNDER_AUTOCAST.items()]
        # The cure for float64 data stays first, since its message may name a 16-bit type too.
        cures = [cures[0], *for_autocast, *cures[1:]]
    for words, cure in cures:
        if re.search(words, said):
            raise InputError(f'torch says "{said}"{_place(error)}. {cure}.') from error
