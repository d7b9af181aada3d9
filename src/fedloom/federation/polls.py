"""The coordinator's answer to the polls of the sites: the job on offer and, at the end, the hash of the final model."""

import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

import grpc

from fedloom.federation import calls
from fedloom.federation.calls import Poll, PollReply, Software
from fedloom.federation.copies import Copies
from fedloom.federation.gate import MemberGate
from fedloom.federation.offer import Offer
from fedloom.federation.reports import SiteReport, SiteReports

if TYPE_CHECKING:  # it imports torch, which a coordinator must not
    from fedloom.federation.connections import Connections


def read_poll(request: bytes, site: str, gate: MemberGate, context: grpc.ServicerContext) -> Poll:
    try:
        return Poll.model_validate_json(request)
    except ValueError:
        gate.reject(context, f"the poll of the site {site} makes no sense")


def reject_a_copy(
    copies: Copies, site: str, process: str, working: bool, gate: MemberGate, context: grpc.ServicerContext
) -> None:
    verdict = copies.judge(site, process, working)
    if verdict == "undecided":
        context.abort(grpc.StatusCode.UNAVAILABLE, f"it is checking that the site {site} is served only once")
    if verdict == "copy":
        gate.reject(
            context,
            f"the site {site} is served twice, as from a copy of its folder. The one that came first goes on. "
            "Stop the `fedloom site serve` that is not wanted.",
        )


class PollService:
    def __init__(
        self,
        gate: MemberGate,
        offer: Offer,
        reports: SiteReports,
        connections: "Connections",
        run: str,
        model_for: Callable[[str], str] = lambda site: "",
        why_plain: str = "",
    ) -> None:
        """`run` is the run's name. `model_for` gives the hash of a site's final model, or "" until there is one."""
        self._gate = gate
        self._offer = offer
        self._reports = reports
        self._connections = connections
        self._run = run
        self._model_for = model_for
        self._why_plain = why_plain[: calls.MAX_REASON]
        self._start = secrets.token_hex(8)
        self._copies = Copies()
        gate.on_offer = (offer, self._why_plain)

    def handler(self) -> grpc.GenericRpcHandler:
        method: grpc.RpcMethodHandler = grpc.unary_unary_rpc_method_handler(self._answer)
        return grpc.method_handlers_generic_handler(calls.SERVICE, {calls.POLL: method})

    def _answer(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        site = self._gate.identify(context).name
        self._reports.note_seen(site)
        poll = read_poll(request, site, self._gate, context)
        if poll.process:  # only `fedloom site serve` gives one, and not the job's own process
            reject_a_copy(self._copies, site, poll.process, self._connections.is_open(site), self._gate, context)
        result = self._model_for(site)
        if report := self._report_in(poll, site, result):
            self._reports.note(site, report, result)
        offer = None if poll.job == self._offer.id else self._offer.content.decode()
        reply = PollReply(start=self._start, offer=offer, model=result, run=self._run, why_plain=self._why_plain)
        return reply.model_dump_json().encode()

    def _report_in(self, poll: Poll, site: str, result: str) -> SiteReport | None:
        """None if the site speaks of another job."""
        if problem := calls.mismatch(site, poll.version, Software()):
            return SiteReport("refused", problem)
        if poll.trouble:
            return SiteReport("unable", poll.trouble)
        if poll.job != self._offer.id:
            return None
        # Until a site has heard of this master's start, it may tell of a model that it has since lost, or of a failure
        # that has since been mended.
        is_current = poll.start == self._start
        if is_current and result and poll.model == result:
            return SiteReport("done")
        if poll.state in ("approved", "done"):  # it may be done with an earlier run of the job
            return SiteReport("approved", poll.reason if is_current else "")
        return SiteReport(poll.state, poll.reason)
