"""The commands and code on a page of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def anchor_of(title):
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def text_of(page):
    """A whole page, or with `page.md#anchor` that section and its subsections."""
    name, _, anchor = page.partition("#")
    text = (ROOT / "docs" / name).read_text()
    if not anchor:
        return text
    [section] = [part for part in text.split("\n## ") if anchor_of(part.splitlines()[0]) == anchor]
    return section


def blocks_on(page, language):
    return re.findall(rf"^```{language}\n(.*?)\n```", text_of(page), re.DOTALL | re.MULTILINE)


def commands_on(page):
    """Each `bash` block. A test unpacks them all, so that a new block cannot go untested."""
    return blocks_on(page, "bash")
