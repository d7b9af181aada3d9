"""`eval.generate`: a language model's answers to the test prompts, during a run.

Only the master generates, from test data that it holds itself. So no site's text is ever sent for it.
"""

import logging
from collections.abc import Callable
from typing import Any, cast

import torch

from fedloom.errors import InputError, user_code
from fedloom.evaluation.history import ANSWERS, Line
from fedloom.master.store.run import Run
from fedloom.model.devices import autocast

#: The most characters that are kept of a text, and that are printed of it.
_KEPT = 2000
_PRINTED = 200
_ON_THE_MASTER = "eval.generate runs on the master, since answers would carry a site's test data out."

log = logging.getLogger("fedloom")


def add_answers(run: Run, line: Line, tested: bool, tick: Callable[[], object]) -> None:
    """Put them and their metrics in the line, if it is time. `tested` says that the master has just tested."""
    job = run.job
    round = line["round"]
    settings = job.eval.generate
    if not settings:
        return
    if not tested:
        raise InputError(f"{_ON_THE_MASTER} Set task.test or task.holdout, and eval.where: master, or remove the key.")
    if round % (settings.every or 1) and round != job.rounds:
        return
    model = run.model.get()
    task = cast(Any, run.task)
    doing = f"generating answers in round {round}"
    with user_code(doing), torch.no_grad(), model.buffers_kept(), autocast(job, model.device):
        metrics, texts = task.answer_tests(model.module, job.eval.batch_size, settings.examples, tick)
    line["test"] |= metrics
    count = min(settings.show, len(texts))
    # Evenly spaced, since the first few would all come from one file.
    for text in (texts[at * len(texts) // count] for at in range(count)):
        line.setdefault(ANSWERS, []).append({part: _short(words, _KEPT) for part, words in text.items()})
        log.info("round %d: %r -> %r", round, _short(text["prompt"], _PRINTED), _short(text["answer"], _PRINTED))


def _short(text: str, most: int) -> str:
    """Both ends, since a question may stand before its context or after it."""
    return text if len(text) <= most else f"{text[: most // 2]} … {text[3 - most // 2 :]}"
