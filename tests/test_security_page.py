"""Each sentence of the page on what each party learns is followed by a hidden comment that names its tests."""

import re

from support.pages import ROOT, text_of

#: Such as <!--secure/test_runs.py::test_lora-->. With no spaces, it adds nothing to the manual's words.
NAMED_TEST = r"<!--([\w/]+\.py)::(test_\w+)-->"
PAGE = text_of("security.md")


def test_each_sentence_names_a_test():
    for line in PAGE.splitlines():
        sentence = re.sub(NAMED_TEST, "", line)
        assert not re.search(r"[.?!]\** ", sentence), f"give each sentence a line: {sentence}"
        is_claim = line and not line.startswith("#") and not line.endswith(":")  # a colon only opens a list
        assert not is_claim or re.search(f"{NAMED_TEST}$", line), f"name its test: {sentence}"


def test_each_named_test_exists():
    named = re.findall(NAMED_TEST, PAGE)
    assert len(named) == PAGE.count("<!--") > 0
    for file, test in named:
        assert f"\ndef {test}(" in (ROOT / "tests" / file).read_text(), f"{file} has no {test}"
