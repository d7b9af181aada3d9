"""A federation on this host, with made-up patients."""

import json
import random
import shutil
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
import yaml

from fedloom.federation import calls, intake
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.egress import EgressFilter
from fedloom.federation.jobs import SiteJob, jobs_of
from fedloom.federation.offer import make_offer
from fedloom.federation.site import SiteFolder
from fedloom.federation.user import UserFolder
from fedloom.launch import site_job
from fedloom.launch.load import load_program
from fedloom.launch.site import own_cluster
from fedloom.system import confinement
from support.jobs import merged
from support.processes import free_address

needs_landlock = pytest.mark.skipif(
    confinement.landlock_version() < confinement.OLDEST_VERSION, reason=f"a coordinator needs {confinement.NEEDS}"
)
TABLE = {
    "task": {"name": "csv", "data": "site:heart", "features": ["age", "chol"], "target": "ill", "classes": [0, 1]},
    "rounds": 3,
    "client": {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 16},
}
#: What `fedloom master --federation` adds to a job.
IMPLIED = {"cluster": {"transport": "grpc"}, "client": {"state_at": "site"}, "eval": {"where": "workers"}}


def write_table(path, rows, seed=0):
    """Each row has a record number of its own, and one of two wards."""
    draw, lines = random.Random(seed), ["mrn,ward,age,chol,ill"]
    for row in range(rows):
        age, chol = draw.gauss(55, 9), draw.gauss(240, 40)
        lines.append(f"MRN{7000 + row},{('oncology', 'cardiology')[row % 2]},{age:.1f},{chol:.0f},{int(age > 55)}")
    Path(path).write_text("\n".join(lines) + "\n")


def audit(folder, event=None):
    lines = [json.loads(line) for line in (Path(folder) / "audit.jsonl").read_text().split("\n")[:-1]]
    return [line for line in lines if event in (None, line["event"])]


def configure(site, data=None, **policy):
    settings = {"data": data or {"heart": "heart.csv"}, "policy": policy}
    (site.folder / "next.yaml").write_text(yaml.safe_dump(settings))
    (site.folder / "next.yaml").replace(site.folder / "site.yaml")


def states(site):
    return [job.status(site.settings()).state for job in jobs_of(site)]


def offered(site, job, members=(), **changes):
    """The site's record of an offer that an honest master would make. `members` are the sites of its sums."""
    job = load_program(merged(merged(job, IMPLIED), changes)).job
    return SiteJob.receive(site, make_offer(job, {member.name: member.fingerprint for member in members}).content)


def admit_new_rows(site):
    """The next job takes the site's data as it is, however few rows have changed."""
    shutil.rmtree(site.folder / intake.FOLDER, ignore_errors=True)


def poll(site, **saying):
    return calls.poll(site.address, own_cluster(site, []), calls.Poll(**saying))


def take_part(site, master, polls_at_the_end=True):
    """Approve the job on offer, and run it on a thread, which is quicker than `site serve`. Gives its future."""
    master.until("listening")
    job, done = SiteJob.receive(site, poll(site).offer.encode()), Future()
    job.approve()
    start = poll(site, job=job.id, state="approved").start

    def work():
        try:
            site_job._work(EgressFilter(job), site.settings(), own_cluster(site, ["cluster.device=cpu"]))
            if polls_at_the_end:  # `fedloom stats` does not stay for it
                poll(site, job=job.id, state="done", model=job.received, start=start)
            done.set_result(job)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return done


class Consortium:
    def __init__(self, folder):
        self.folder, self.address = Path(folder), free_address()
        self.federation = Federation.create(self.folder / "fed", self.address)

    def site(self, name, rows=60, folder=None, **policy):
        """A member, whose table is `site:heart`."""
        site = SiteFolder.create(self.folder / (folder or name), name)
        write_table(site.folder / "heart.csv", rows, name)
        configure(site, **policy)
        self.invite(site)
        return site

    def user(self, name):
        user = UserFolder.create(self.folder / name, name)
        self.invite(user)
        return user

    def configure(self, **settings):
        (self.federation.folder / "federation.yaml").write_text(yaml.safe_dump({"address": self.address} | settings))

    def serve(self, cli, *options):
        """Start the coordinator, and wait until it answers."""
        coordinator = cli.start("federation", "serve", self.federation.folder, *options)
        coordinator.until("serving the federation")
        return coordinator

    def invite(self, site, **life):
        self.federation.add(site.folder / "request.pem", self.folder / "invite", **life)
        site.join(self.folder / "invite")
