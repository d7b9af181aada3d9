"""`support.troubled`, with a phase for each step of each secure sum, at a site and on the master."""

from fedloom.master.dispatcher import Dispatcher
from fedloom.secure.messages import Step
from fedloom.secure.party import Party
from support import troubled
from support.troubled import around, hit

purposes = {}


def _phase(who, asked):
    step = Step.model_validate_json(asked)
    if step.terms:
        purposes[step.attempt] = step.terms.purpose
    return f"{who}-{purposes.get(step.attempt)}-{'signing' if step.terms else 'masking' if step.keys else 'opening'}"


@around(Party, "answer")
def _(answer, party, asked):
    found = answer(party, asked)
    hit(_phase("site", asked), party._held and party._held[0].cohort[0])
    return found


@around(Dispatcher, "collect")
def _(collect, dispatcher, request, *given):
    missing = collect(dispatcher, request, *given)
    if request.work and request.work[0].step:
        hit(_phase("master", request.work[0].step), round=request.work[0].round)
    return missing


class Troubled(troubled.Troubled):
    pass
