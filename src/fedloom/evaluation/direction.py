"""Whether a metric should rise or fall, as far as its name tells."""

import logging
import re

_LOWER = re.compile(
    r"\w*(loss|losses|error|errors|entropy|divergence|distance|perplexity)"
    r"|brier|cer|cost|ece|err|fid|fnr|fpr|hausdorff|kl|mae|mape|mse|msle|nll|ppl|regret|rmse|rmsle|smape|wer"
)
_HIGHER = re.compile(
    r"\w*(accuracy|accuracies|precision|recall|correlation)"
    r"|acc|ap|auc|auprc|auroc|bleu|dice|iou|kappa|map|margin|mcc|miou|psnr|reward|rouge|sensitivity|specificity|ssim"
    r"|f|r|top"  # as in f1, r2 and top5
)

log = logging.getLogger("fedloom")


def _has(pattern: re.Pattern[str], name: str) -> bool:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return any(map(pattern.fullmatch, words))


def lower_is_better(name: str, mode: str | None = None) -> bool:
    """`mode` is what the job says, if it does."""
    return mode == "min" if mode else _has(_LOWER, name)


def is_clear(name: str) -> bool:
    """Whether the name's words point one way, and only one."""
    return _has(_LOWER, name) != _has(_HIGHER, name)


def say_guess(name: str, key: str) -> None:
    """Log which direction is taken as better, and that `key` sets it. It warns unless the name is well known."""
    lower = _has(_LOWER, name)
    level = logging.INFO if is_clear(name) else logging.WARNING
    better, other = ("lower", "max") if lower else ("higher", "min")
    log.log(level, "taking a %s %s as better. If that is wrong, set %s: %s", better, name, key, other)
