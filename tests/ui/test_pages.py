"""Each page of `fedloom ui`, in headless Chromium."""

import json
import re
import zipfile

from playwright.sync_api import expect

from fedloom.federation.submission import pack
from fedloom.launch.ui.render import PAGE_ROWS
from fedloom.launch.ui.server import make_app
from support.federation import TABLE, Consortium, needs_landlock, offered, states, write_table
from support.gate import IMPORTABLE, Gate
from support.jobs import PLAIN, bits, write_job

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
OWN_TASK = f"""from support.tasks import Plain


class Own(Plain):
    note = "</pre>{MARKUP}"
    width = 4
"""


def test_runs_appear_grow_and_are_compared(page, look, address_of, cli, train, tmp_path):
    runs = tmp_path / "runs"
    runs.mkdir()
    page.goto(address_of(runs))
    expect(page.get_by_text("There is no run yet")).to_be_visible()
    look("no-runs")

    train(PLAIN, out=runs / "older" / "plain", rounds=8, about={"title": MARKUP})
    page.get_by_label("Compare older/plain").check()
    gate = Gate(runs)
    gate.hold_after(2)
    running = cli.start("run", write_job(runs, gate.job, cluster={"workers": 0}), env=IMPORTABLE)
    expect(page.get_by_role("row").filter(has=page.get_by_label("Compare run"))).to_contain_text("2 of 4")
    expect(page.get_by_text(MARKUP)).to_be_visible()
    look("runs")

    page.get_by_label("Compare run").check()  # the first tick has outlasted the changes
    page.get_by_role("button", name="Compare ticked runs").click()
    expect(page.locator("#differing")).to_contain_text("client.optimizer.lr")
    loss = page.get_by_role("img", name="test loss, by round").locator("polyline")
    expect(loss).to_have_count(2)
    before = loss.evaluate_all("curves => curves.map(curve => curve.points.length)")
    gate.open()
    running.wait(0)
    expect(page.locator("#progress .state")).to_have_text(["finished", "finished"])
    page.wait_for_function(
        "sum => [...document.querySelectorAll('[aria-label^=\"test loss\"] polyline')]"
        ".reduce((points, curve) => points + curve.points.length, 0) > sum",
        arg=sum(before),
    )
    look("compare")
    page.get_by_role("link", name="By bytes").click()
    expect(page.get_by_role("img", name="test loss, by kB up and down")).to_be_visible()
    page.get_by_role("link", name="The full report").click()
    expect(page.get_by_role("heading", name="Where the time went")).to_be_visible()

    page.go_back()
    cli.started[0].kill()
    expect(page.get_by_text("can no longer be brought up to date")).to_be_visible()


def test_a_long_list_has_pages_and_outlasts_a_damaged_run(tmp_path):
    for number in range(PAGE_ROWS + 1):
        (tmp_path / f"run{number}").mkdir()
        (tmp_path / f"run{number}" / "job.yaml").write_text("rounds: 9" if number else "[")
        line = {"round": 3, "test": {"loss": 0.25}, "padding": "x" * 200_000 * (number == 7)}
        (tmp_path / f"run{number}" / "metrics.jsonl").write_text(json.dumps(line) + '\n{"round": 4, "te')
    browser = make_app(tmp_path, "t").test_client()
    first, second = (browser.get(f"/?token=t&start={start}").text for start in (0, PAGE_ROWS))
    assert "Older" in first and "Older" not in second
    both = first + second
    assert both.count("3 of 9") == both.count("test loss 0.25") == PAGE_ROWS and both.count(">damaged<") == 1
    assert browser.get("/?token=t&name=RUN7").text.count("3 of 9") == 1
    assert "Tick from 1 to" in browser.get("/compare?token=t").text


def test_an_analysis_is_listed_and_has_its_report(train, tmp_path):
    write_table(tmp_path / "heart.csv", 100)
    task = {"name": "csv", "data": str(tmp_path / "heart.csv"), "features": ["age"], "target": "chol"}
    train({"task": task, "analysis": {"name": "glm", "family": "gaussian"}, "cluster": {"workers": 0}})
    browser = make_app(tmp_path, "t").test_client()
    assert ">finished<" in browser.get("/compare?token=t&run=run0").text
    assert "intercept" in browser.get("/report?token=t&run=run0").text


def test_an_officer_reads_compares_approves_and_refuses(page, look, address_of, tmp_path):
    site = Consortium(tmp_path).site("va")
    page.goto(address_of(site.folder))
    expect(page.get_by_text("No job has been offered")).to_be_visible()
    look("no-offers")

    code = tmp_path / "own.py"
    code.write_text(OWN_TASK)
    job = TABLE | {"task": {"name": f"{code}:Own"}, "about": {"title": "Heart risk", "purpose": MARKUP}}
    offered(site, job)
    page.get_by_role("link", name="Heart risk").click()
    expect(page.locator("#code")).to_contain_text(f"</pre>{MARKUP}")
    expect(page.locator(".facts")).to_contain_text(MARKUP)
    page.get_by_label("Until the end of").fill("2999-01-01")
    page.get_by_text("Also approve jobs").click()
    page.get_by_label("client.optimizer").check()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#state")).to_contain_text("approved")
    expect(page.locator(".facts")).to_contain_text("Expiry")

    tuned = offered(site, job, client={"optimizer": {"name": "sgd", "lr": 0.5}})
    assert tuned.status(site.settings()).state == "approved"
    code.write_text(OWN_TASK.replace("width = 4", "width = 8  # \u202e"))
    offered(site, job, about={"title": "Heart risk, wider"}, rounds=30)
    page.get_by_role("link", name="Offers").click()
    look("offers")
    page.get_by_role("link", name="Waiting for you").click()
    expect(page.locator("#offers tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Heart risk, wider").click()
    expect(page.locator(".added")).to_have_text(r"+    width = 8  # \u202e")
    expect(page.locator("#difference")).to_contain_text("rounds")
    look("offer")
    page.get_by_label("A reason").fill("Not in the protocol")
    page.get_by_role("button", name="Refuse").click()
    expect(page.locator("#state")).to_contain_text("Not in the protocol")
    assert sorted(states(site)) == ["approved", "approved", "refused"]

    page.get_by_role("link", name="What has left").click()
    expect(page.get_by_text("Nothing has left this site")).to_be_visible()
    look("nothing-sent")


@needs_landlock
def test_a_researcher_follows_a_run_from_its_approval_to_its_model(page, look, address_of, cli, tmp_path):
    consortium = Consortium(tmp_path)
    ana, ben = consortium.user("ana"), consortium.user("ben")
    at_home = address_of(ana.folder)
    page.goto(at_home)
    expect(page.get_by_role("alert")).to_contain_text("no answer from the coordinator")
    consortium.serve(cli)
    page.reload()
    expect(page.get_by_text("The queue is empty")).to_be_visible()
    look("no-queue")
    page.get_by_role("link", name="Sites").click()
    expect(page.get_by_text("has no site yet")).to_be_visible()

    site = consortium.site("va", 400, max_epsilon=3)
    consortium.site("zurich")
    cli.start("site", "serve", site.folder)
    expect(page.locator("#sites .state")).to_have_text(["online", "offline"])
    look("sites")

    private = {"privacy": {"unit": "example", "clip": 1.0, "epsilon": 2, "delta": 1e-5}, "task": {"validation": 0.5}}
    job = write_job(tmp_path, TABLE, **private, sites=["va"], about={"title": "Heart risk"})
    [id] = ana.submit(pack(job, []))
    ana.submit(pack(job, ["sites=[zurich]", f"about.title='{MARKUP}'"]))
    [other] = ben.submit(pack(job, ["sites=[zurich]", "about.title=Lung risk"]))
    page.get_by_role("link", name="Queue").click()
    page.get_by_role("link", name="Lung risk").click()
    expect(page.get_by_text("Only ben can")).to_be_visible()
    refused = page.request.post(page.url.replace("?", "/cancel?"))
    assert refused.status == 400 and ben.run(other).state == "waiting"
    page.go_back()
    page.get_by_role("link", name=MARKUP).click()
    page.get_by_text("Cancel this run").click()
    page.get_by_role("button", name="Yes, cancel it").click()
    expect(page.locator("#run .state")).to_have_text("cancelled")

    page.get_by_role("link", name="Queue").click()
    page.get_by_role("link", name="Heart risk").click()
    expect(page.get_by_role("row").filter(has_text="yet to approve")).to_contain_text("va")
    look("waiting")
    at_the_run = page.url
    at_the_site = address_of(site.folder)
    page.goto(at_the_site)
    page.get_by_role("link", name="Heart risk").click()
    expect(page.locator(".facts")).to_contain_text("by ana")
    look("private-offer")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#state")).to_contain_text("approved")

    page.goto(at_the_run)
    expect(page.locator("#run .state")).to_have_text("finished")
    expect(page.get_by_role("img", name="validation loss, by round")).to_be_visible()
    look("finished")
    with page.expect_download() as download:
        page.get_by_role("link", name="Fetch the results").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert archive.read("model.safetensors") == bits(site.folder / "runs" / ana.run(id).job)
        assert {"report.html", "metrics.jsonl"} <= set(archive.namelist())
    page.goto(at_home)
    expect(page.locator("#queue .state")).to_have_text(["waiting", "cancelled", "finished"])
    look("queue")

    page.goto(at_the_site)
    page.get_by_role("link", name="Budget").click()
    expect(page.locator("#budget")).to_contain_text(re.compile(r"(1\.9\d+|2) of 3"))
    look("budget")
    page.get_by_role("link", name="What has left").click()
    expect(page.locator("#sent")).to_contain_text("update (noisy)")
    expect(page.locator("#sent tbody tr")).to_have_count(4)
    expect(page.locator("#sent")).to_contain_text("SHA-256")
    look("sent")
