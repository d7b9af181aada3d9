"""The commands and code on a page of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks_on(page, language):
    return re.findall(rf"^```{language}\n(.*?)\n```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def commands_on(page):
    """Each `bash` block. A test unpacks them all, so that a new block cannot go untested."""
    return blocks_on(page, "bash")
