"""The commands on a page of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def commands_on(page):
    """Each `bash` block. A test unpacks them all, so that a new block cannot go untested."""
    return re.findall(r"^```bash\n(.*?)\n```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
