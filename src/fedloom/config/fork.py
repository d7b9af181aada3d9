"""Where a fork begins."""

import re
from pathlib import Path
from typing import Any

from pydantic import model_validator

from fedloom.config.section import Count, Section


class ForkPoint(Section):
    run: Path
    """The run folder that the fork goes on from. It is only read."""
    round: Count
    """The round of one of its checkpoints."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, str | Path):
            return value
        found = re.fullmatch(r"(.+)@([0-9]{1,18})", str(value), re.DOTALL)
        if not found:
            raise ValueError(f"write RUN@ROUND, as in runs/first@50, not {str(value)!r:.80}")
        return {"run": found[1], "round": found[2]}
