"""From whom each worker gets the model, and what follows when a link is slow or fails."""

from types import SimpleNamespace

from fedloom.aggregation.relay_policy import RelayPolicy
from fedloom.aggregation.work import Version
from fedloom.config.job import Job
from fedloom.master.membership import Contact, RemoteWorker
from fedloom.master.relay.planner import RelayPlanner
from fedloom.master.relay.routes import BrokenLink
from fedloom.site import Site

SITES = {name: Site(name, [name], {}) for name in "xy"}


class Cluster:
    def __init__(self, hosts, sites=None, private=False):
        self.planner = RelayPlanner()
        self.planner.open(SimpleNamespace(private=private, relay=RelayPolicy(Job(task="any", rounds=1))))
        self.workers = []
        for number, (host, site) in enumerate(zip(hosts, sites or "x" * len(hosts), strict=True)):
            contact = Contact(f"{host}:{number}", host=host)
            self.workers.append(RemoteWorker(None, str(number), contact=contact, site=SITES[site]))
            self.planner.admit(self.workers[-1])

    def sources(self, now=0, size=1 << 20):
        """Of a new version. It is "m" for the master at the head of a chain, and "-" for a worker in no chain."""
        self.planner.advance(now, unanswered=None)
        version = Version(nbytes=size)
        self.downloads = [self.planner.orders(worker, version, holds=False).download for worker in self.workers]
        return "".join(one.source.worker.name if one and one.source else "m" if one else "-" for one in self.downloads)


def test_the_chain_enters_each_host_once_and_a_small_model_stays_out_of_it():
    cluster = Cluster("aabbbc")
    assert cluster.sources() == "m00232"
    assert cluster.sources(size=(1 << 20) - 1) == "------"


def test_a_model_is_checked_from_the_first_stranger_on():
    cluster = Cluster("abcd", sites="xxyy")
    assert cluster.sources() == "m012"
    assert [download.needs_digest for download in cluster.downloads] == [False, False, True, True]


def test_under_a_secret_sample_no_site_sees_another_ask_for_the_model():
    assert Cluster("abcd", sites="xyxy", private=True).sources() == "mm01"


def test_only_the_ends_of_a_slow_link_leave_the_chain_and_for_longer_each_time():
    cluster = Cluster("abcde")
    for now, back_at in ((0, 600), (600, 1800)):
        assert cluster.sources(now) == "m0123"
        for download, seconds in zip(cluster.downloads, [1.0, 1.1, 9.0, 9.1, 9.2], strict=True):
            cluster.planner.note_download(download, seconds, now)
        assert cluster.sources(back_at - 1) == "m--03"
    warnings = [cluster.planner.take_warning(worker) for worker in cluster.workers * 2]
    assert ["took 9.0 s" in warning for warning in warnings if warning] == [True]


def test_a_link_that_fails_because_its_sender_is_lost_is_not_held_against_the_receiver():
    cluster = Cluster("abc")
    cluster.sources()
    cluster.planner.note_download(cluster.downloads[2], BrokenLink("c:2", "b:1", "it closed"), now=0)
    cluster.planner.remove(cluster.workers.pop(1))
    assert cluster.sources() == "m0"
    assert not any(map(cluster.planner.take_warning, cluster.workers))
