"""Made-up runs, and their report as a browser would parse it."""

import json
from html.parser import HTMLParser

import yaml

from fedloom.report.page import write_report

HOSTILE = "<script>alert(1)</script>\"'&\u202e"


class Page(HTMLParser):
    def __init__(self, runs):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        write_report(runs, runs[0].parent / "report.html")
        self.source = (runs[0].parent / "report.html").read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += f"{data.strip()}|" if data.strip() else ""


def make_run(folder, losses, summary=None, extra=(), **settings):
    folder.mkdir(parents=True)
    job = {"task": {"name": "t"}, "rounds": 2, "seed": 0, "out": str(folder)} | settings
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    spent = {"seconds": 2, "bytes_up": 1000, "bytes_down": 500}
    rows = [{"round": at, "test": {"loss": loss}} | spent | dict(extra) for at, loss in enumerate(losses, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if summary:
        (folder / "summary.json").write_text(json.dumps({"reason": "rounds"} | summary))
    return folder
