"""The sites that an offer names for its secure sums, and whether this site will form sums with them."""

from pydantic import BaseModel, Field

from fedloom.config.protections import Protections
from fedloom.errors import InputError
from fedloom.federation.offer import Offer
from fedloom.federation.policy import Policy, PolicyRefusal
from fedloom.federation.site import SiteFolder
from fedloom.system.files import read_sealed, write_sealed

_RECORD = "members.json"
_NEEDS_A_PERSON = "A person at the site must approve this job."


class Accepted(BaseModel):
    #: The fingerprints, by name, that a person last approved, or else those of the site's first secure job.
    members: dict[str, str] = Field(default_factory=dict)
    #: The name of every site that was ever among those, by its fingerprint.
    names: dict[str, str] = Field(default_factory=dict)


def accepted(site: SiteFolder) -> Accepted:
    try:
        return Accepted.model_validate(read_sealed(site.folder / _RECORD))
    except FileNotFoundError:
        return Accepted()
    except (ValueError, TypeError):
        raise InputError(f"the site's file {_RECORD} is damaged. Restore it, or delete it.") from None


def accept(offer: Offer, site: SiteFolder) -> None:
    if not offer.members:
        return
    known = accepted(site)
    if known.members != offer.members:
        names = known.names | {fingerprint: name for name, fingerprint in offer.members.items()}
        write_sealed(site.folder / _RECORD, Accepted(members=offer.members, names=names).model_dump())


def check(offer: Offer, site: SiteFolder, rules: Policy) -> None:
    """Raises `PolicyRefusal` if not even a person may approve these members."""
    if offer.members and offer.members.get(site.name) != site.fingerprint:
        raise PolicyRefusal("approval: this site is not among the members that the job names for its secure sums")
    for name, fingerprint in offer.members.items():
        if rules.peers and fingerprint not in (*rules.peers, site.fingerprint):
            raise PolicyRefusal(f"policy.peers: the job's member {name} has the unknown fingerprint {fingerprint}")


def why_approval_is_needed(offer: Offer, site: SiteFolder, rules: Policy) -> str:
    """Under `approve: builtin`, a master could otherwise get sums with and without a site, and subtract."""
    protections = Protections.of(offer.job)
    if not protections.masks:
        return ""
    if protections.open_figures:
        return f"approval: with eval.per_client, each client's figures leave with no mask. {_NEEDS_A_PERSON}"
    if not offer.members:
        return f"approval: the offer does not name the members of its secure sums. {_NEEDS_A_PERSON}"
    if offer.fewest_members < len(offer.members):
        return f"approval: with round.min_sites, the master chooses which members are in a sum. {_NEEDS_A_PERSON}"
    known = accepted(site).members
    if known and known != offer.members:
        return f"approval: the members are not those of the site's last secure job. {_NEEDS_A_PERSON}"
    if not known and not rules.peers and "secure_aggregation" in rules.require:
        return f"policy.require: nobody has vouched for the members, and policy.peers is empty. {_NEEDS_A_PERSON}"
    return ""
