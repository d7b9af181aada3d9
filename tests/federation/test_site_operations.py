"""What a site's IT department sees: its log, its metrics and its hook."""

import json
import re
import sys

from fedloom.federation import hook
from fedloom.federation.jobs import jobs_of
from support.federation import TABLE, offered, states
from support.jobs import write_job
from support.processes import wait_until
from support.scraping import get, scrape

TITLE = "$(touch hacked); `touch hacked`\n'\""
RECORD = [sys.executable, "-c", "import sys; open('heard', 'a').write(sys.stdin.read())"]


def set_hook(site, command):
    (site.folder / "site.yaml").write_text(json.dumps({"data": {"heart": "heart.csv"}, "on_offer": command}))


def heard(site):
    path = site.folder / "heard"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_a_healthy_run_has_json_logs_metrics_a_hook_and_no_alarm(consortium, cli, tmp_path):
    site = consortium.site("va")
    set_hook(site, RECORD)
    serving = cli.start("site", "serve", site.folder, "--metrics", "127.0.0.1:0", env={"FEDLOOM_LOG_FORMAT": "json"})
    serving.until("serving as the site")
    root = re.search(r"serving (\S+)/metrics", serving.output)[1]
    assert get(f"{root}/healthz") == (200, "ok\n")

    master = cli.start("master", write_job(tmp_path, TABLE, about={"title": TITLE}), "--federation", "fed")
    serving.until(lambda: heard(site) and scrape(root)["fedloom_site_offers", "pending"])
    assert scrape(root)["fedloom_site_last_answer_timestamp_seconds",] > 0
    jobs_of(site)[0].approve()
    master.wait(0)
    serving.until(lambda: states(site) == ["done"] and not scrape(root)["fedloom_site_running",])
    [row] = heard(site)
    assert (row["title"], row["state"], row["site"]) == (TITLE, "pending", "va")
    assert not list(tmp_path.rglob("hacked"))

    for text in (serving.output, site.log.read_text()):
        records = [json.loads(line) for line in text.split("\n")[:-1]]
        assert any("round 3" in record["message"] for record in records)
        assert [one for one in records if one["level"] != "info" or re.search("(?i)fail|error", one["message"])] == []

    (site.folder / "site.yaml").write_text("data: [")
    serving.until(lambda: get(f"{root}/healthz")[0] == 503)


def test_the_hook_hears_once_of_an_offer_and_again_when_it_waits_anew(consortium, monkeypatch, caplog):
    monkeypatch.setattr(hook, "MAX_IN_AN_HOUR", 3)
    site = consortium.site("va")
    set_hook(site, RECORD)
    telling = hook.OfferHook()

    def tell(job):
        for _ in range(2):
            telling.tell(job, job.status(site.settings()), site.settings())

    first = offered(site, TABLE)
    tell(first)
    first.approve()
    tell(first)
    (site.folder / "jobs" / first.id / "decision").unlink()
    tell(first)
    set_hook(site, "false secret")
    tell(offered(site, TABLE, seed=1))
    tell(one_too_many := offered(site, TABLE, seed=2))
    wait_until(lambda: "it exited with 1" in caplog.text, lambda: "the hook's failure")
    assert [row["id"] for row in heard(site)] == [first.id, first.id]
    assert "secret" not in caplog.text and not one_too_many.told.exists()
