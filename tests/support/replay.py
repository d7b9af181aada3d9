"""Record what a real master says to a site, and say it again to that site with other data.

The site's randomness is fixed, so its keys are the same each time, and the other sites' signatures still fit.
"""

import hashlib
import secrets
import shutil
import sys
import threading
from collections import Counter, deque
from types import SimpleNamespace

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedloom.federation import calls
from fedloom.federation.channels import ChannelWrapper
from fedloom.federation.egress import EgressFilter
from fedloom.federation.jobs import SiteJob
from fedloom.launch import site_job
from fedloom.launch.site import own_cluster
from fedloom.protos import control_pb2 as pb
from fedloom.secure import client
from fedloom.transport.channel import Channel, Disconnected, Ending
from support.federation import take_part

_at_site = threading.local()


def _draw(count):
    """Each line of the source has a stream of its own, so a draw that the data adds moves no other."""
    caller = sys._getframe(3)
    line = (caller.f_code.co_filename, caller.f_lineno)
    _at_site.draws[line] += 1
    return hashlib.shake_256(repr((_at_site.name, line, _at_site.draws[line])).encode()).digest(count)


def _fix_randomness(patch):
    def fix(owner, name, fixed):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *given: (fixed if getattr(_at_site, "name", "") else real)(*given))

    fix(secrets, "token_bytes", lambda count=32: _draw(count))
    fix(secrets, "token_hex", lambda count=32: _draw(count).hex())
    fix(secrets, "randbits", lambda bits: int.from_bytes(_draw(bits // 8 + 1)) % (1 << bits))
    fix(secrets, "randbelow", lambda limit: int.from_bytes(_draw(limit.bit_length() // 8 + 9)) % limit)
    fix(X25519PrivateKey, "generate", lambda: X25519PrivateKey.from_private_bytes(_draw(32)))
    patch.setattr(client, "_SIGNATURE", ec.ECDSA(hashes.SHA256(), deterministic_signing=True))


class _Recorder(ChannelWrapper):
    def __init__(self, inner, script):
        super().__init__(inner)
        self._script = script

    def receive(self):
        message = super().receive()
        self._script.append(pb.Message.FromString(message.SerializeToString()))
        return message

    def receive_bytes(self):
        piece = super().receive_bytes()
        self._script.append(pb.Message(chunk=bytes(piece)))
        return piece


class _Player(Channel):
    peer_host = "master"

    def __init__(self, script):
        super().__init__()
        self._script = deque(script)
        self._work = None
        #: Each message of the site, with the work that it answers.
        self.heard = []

    def send(self, message):
        self.heard.append((self._work, pb.Message.FromString(message.SerializeToString())))

    def receive(self):
        if not self._script:
            raise Disconnected("", Ending.FINISHED)
        message = self._script.popleft()
        if message.HasField("work"):
            self._work = message.work
        return message

    def close(self, ending=Ending.LOST, text=""):
        self._mark_closed()


class Replay:
    """Runs the job that `master` offers with all `sites`, and keeps the first one's part."""

    def __init__(self, patch, sites, master, stats=False):
        self._patch = patch
        self.site = sites[0]
        self._before = self.site.folder.with_name("before")
        self._script = []
        _fix_randomness(patch)
        self._work = site_job._work
        dial = site_job.DialedChannel

        def dial_and_record(*given):
            channel = dial(*given)
            return _Recorder(channel, self._script) if _at_site.name == self.site.name else channel

        def work(egress, *given):
            if egress.name == self.site.name:
                shutil.copytree(self.site.folder, self._before)
            self._work_at_site(egress, *given)

        patch.setattr(site_job, "DialedChannel", dial_and_record)
        patch.setattr(site_job, "_work", work)
        parts = [take_part(site, master, polls_at_the_end=not stats) for site in sites]
        self.job, *_ = [part.result() for part in parts]
        master.wait(0)

    def _work_at_site(self, egress, *given):
        _at_site.name, _at_site.draws = egress.name, Counter()
        try:
            self._work(egress, *given)
        finally:
            _at_site.name = ""

    def heard(self, change=lambda rows: rows):
        """All that the site says when its table's lines are changed so. It has no record of any rows before."""
        folder = self.site.folder
        shutil.rmtree(folder)
        shutil.copytree(self._before, folder)
        shutil.rmtree(folder / "rows", ignore_errors=True)
        header, *rows = (folder / "heart.csv").read_text().splitlines()
        (folder / "heart.csv").write_text("\n".join([header, *change(rows)]) + "\n")
        player = _Player(self._script)
        self._patch.setattr(site_job, "DialedChannel", lambda *_: player)
        self._patch.setattr(calls, "poll", lambda *_: SimpleNamespace(offer=None, model=""))
        cluster = own_cluster(self.site, ["cluster.device=cpu"])
        self._work_at_site(EgressFilter(SiteJob(self.site, self.job.id)), self.site.settings(), cluster)
        return player.heard
