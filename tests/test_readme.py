import re
import shlex
from pathlib import Path

from support.jobs import lines
from support.pages import ROOT, anchor_of

README = (ROOT / "README.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_the_readmes_own_task_runs_and_learns(cli, tmp_path):
    [task], [job] = blocks("python"), blocks("yaml")
    assert len(task.splitlines()) < 25
    (tmp_path / "task.py").write_text(task)
    (tmp_path / "job.yaml").write_text(job)
    for command in blocks("bash")[1].splitlines():
        cli(*shlex.split(command, comments=True)[1:])
    history = lines(tmp_path / "runs" / "job")
    assert [line["round"] for line in history] == list(range(41))
    assert history[-1]["test"]["accuracy"] > 0.85


def test_every_link_in_the_manual_leads_somewhere():
    pages = [
        *ROOT.glob("*.md"),
        *ROOT.glob("docs/*.md"),
        *ROOT.glob("reproductions/*.md"),
        ROOT / "benchmarks/README.md",
    ]
    for page in pages:
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in map(anchor_of, titles), f"{page.name} links to {target}#{anchor}"
    assert all(f"docs/{page.name}" in README for page in ROOT.glob("docs/*.md"))


def test_every_page_that_a_source_file_names_exists():
    folders = ["src", "master", "worker", "launch", "protos", "docker", "examples", "benchmarks", "tests", ".ci"]
    kinds = {"", ".py", ".yaml", ".proto", ".service", ".sbatch"}
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in kinds]
    files = [path for path in files if ".work" not in path.relative_to(ROOT).parts]  # the peers are installed there
    for path in filter(Path.is_file, files):
        for page in re.findall(r"\bdocs/[a-z-]+\.md", path.read_text(errors="replace")):
            assert (ROOT / page).exists(), f"{path.relative_to(ROOT)} names {page}"


def test_the_manual_has_under_30000_words():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert sum(len(page.read_text().split()) for page in pages) < 30_000
