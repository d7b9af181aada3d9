"""A site's half of a secure sum. It takes the master for a liar, and checks each step before anything leaves."""

import json
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_der_public_key

from fedloom.errors import InputError
from fedloom.secure.editions import edition
from fedloom.secure.figures import Misfit
from fedloom.secure.masks import Parts, add_masks, digest, secret_digest
from fedloom.secure.messages import MIN_SITES, SCALE, Answer, Member, SignedKey, Step, Terms
from fedloom.secure.pairs import LABEL, Mask, Pairs, agree, derive
from fedloom.secure.record import Opening, Openings, Pledge
from fedloom.secure.shares import Shares
from fedloom.system.keys import Key, fingerprint, key_pem, public_der

_SIGNATURE = ec.ECDSA(hashes.SHA256())

#: Makes an upload, before its masks. It raises `Misfit` rather than clip a value.
Encoder = Callable[[Terms], np.ndarray]


@dataclass(frozen=True)
class Input:
    """What a site has worked out, and holds ready to add."""

    run: str
    round: int
    cohort: Sequence[str]
    #: The site's own name for its data. No other site or master sees it.
    data: str
    #: Hashes of the model and of the settings, as the site has received them.
    model: bytes
    settings: bytes
    #: All of the input's bytes. They are read once.
    content: Parts
    #: By the purposes for which it may be summed.
    encoders: Mapping[str, Encoder]
    #: Names the job and the work, so that the master cannot compare the site's inputs to two requests.
    job: bytes = b""
    #: What else has decided the input, such as the stored states that the master has picked. No tag shows it.
    circumstances: bytes = b""
    #: The job's `round.min_sites`. The site takes no other threshold from the master.
    min_sites: int | None = None
    #: An update in buffered rounds. It may join a later round's sum, with updates on other versions of the model.
    is_buffered: bool = False

    @property
    def may_be_late(self) -> bool:
        """Without `round.min_sites`, each round waits for all sites, so they can insist on one round and one model."""
        return self.is_buffered and self.min_sites is not None


@dataclass
class _Attempt:
    name: str
    terms: Terms
    context: bytes
    identities: list[ec.EllipticCurvePublicKey]
    #: The site's own place among the members.
    place: int
    key: X25519PrivateKey
    #: Under `round.min_sites`, for the shares that the others deal to this site.
    sealing: X25519PrivateKey | None
    #: Of its own mask. Without that, an upload that the master calls late could be opened by the other sites' sum.
    seed: bytes
    #: The one step that may follow. So no mask is on two uploads, and no two lists of survivors are signed.
    expects: str
    pairs: Pairs | None = None
    shares: Shares | None = None


def _has_signed(identity: ec.EllipticCurvePublicKey, signature: str, content: bytes) -> bool:
    try:
        identity.verify(bytes.fromhex(signature), content, _SIGNATURE)
    except InvalidSignature:
        return False
    return True


class SumBudget(Protocol):
    def has_room(self, noise: float) -> bool:
        """Whether one more sum with this noise in shares would stay within it."""

    def pay(self, noise: float) -> None:
        """Record that sum before it leaves, or raise."""


class SecAggClient:
    def __init__(
        self,
        key: Key,
        openings: Openings,
        advice: str,
        peers: Collection[str] = (),
        refuse: Callable[[str], Exception] = InputError,
    ) -> None:
        """`advice` tells how to allow a sum that `openings` objects to, and may name its `{record}`.

        Without `peers`, any site may take part.
        """
        self._key = key
        self._openings = openings
        #: Where the site keeps what it knows of its sums.
        self.folder = openings.folder.parent
        self.ledger_folder = openings.spent
        #: A limit on noisy sums over all of the site's jobs, if it has one.
        self.budget: SumBudget | None = None
        self._advice = advice
        self._refuse = refuse
        self._peers = {*peers, fingerprint(key.public_key())} if peers else None
        self._secret = derive(key_pem(key), [b"tags"])
        self._content_key = derive(key_pem(key), [b"content"])
        self._held: Input | None = None
        self._member: Member | None = None
        self._attempt: _Attempt | None = None
        #: A buffered update waits here for its round, while the site evaluates newer versions.
        self._buffered: tuple[Input, Member] | None = None

    def tag(self, *parts: bytes) -> bytes:
        """A hash that only this site can make, so that no guess at the parts can be tested against it."""
        keyed = hmac.HMAC(self._secret, hashes.SHA256())
        keyed.update(digest(parts))
        return keyed.finalize()

    def tag_of_content(self, content: Parts) -> bytes:
        """As `tag`, and quick for many bytes."""
        return self.tag(secret_digest(self._content_key, content))

    def forget(self, keep_buffered: bool = False) -> None:
        if not keep_buffered:
            self._buffered = None
        self._held = None
        self._member = None
        self._attempt = None

    def hold(self, held: Input) -> Member:
        """The tag changes only if the same request in the same circumstances gives another input, as new data does.

        Else equal tags would show equal inputs, such as the zeros of a site that weights have made diverge.
        """
        cohort = digest(client.encode() for client in held.cohort)
        request = self.tag(held.job, held.model, cohort)
        content = self.tag_of_content(held.content)
        held = replace(held, content=[content])  # all that an opening needs of it
        number = edition(self._openings.folder.with_name("inputs"), request + held.circumstances, content.hex())
        tag = self.tag(request, str(number).encode())
        member = Member(identity=public_der(self._key.public_key()).hex(), cohort=cohort.hex(), tag=tag.hex())
        self._held = held
        self._member = member
        self._attempt = None
        if held.is_buffered:
            self._buffered = (held, member)
        return member

    def answer(self, asked: bytes) -> tuple[Answer, np.ndarray | None]:
        """The answer to one of the master's steps, with the masked upload if that was asked for.

        After a restart, or on another replica, the site knows nothing of the attempt. Its answer is then empty, and the
        master begins anew.
        """
        try:
            step = Step.model_validate_json(asked)
        except ValueError:
            raise self.refusal("the master's step makes no sense") from None
        if step.terms:
            return Answer(key=self._begin(step.attempt, step.terms)), None
        if step.confirmations is not None:
            return Answer(shares=self._give_up_shares(step.attempt, step.confirmations)), None
        held = self._held
        attempt = self._attempt
        if held is None or attempt is None or (attempt.name, attempt.expects) != (step.attempt, step.asks):
            return Answer(), None
        if step.asks == "shares":
            return Answer(sealed=self._deal(attempt, step.peers or [])), None
        if step.asks == "uploads":
            return Answer(uploads=True), self._upload(attempt, step, held)
        if step.asks == "confirmations":
            return Answer(confirmation=self._confirm(attempt, step.survivors or [], held)), None
        self._consult_openings(*self._opening(attempt, held), record=True)
        return Answer(seed=attempt.seed.hex()), None

    def refusal(self, reason: str, rule: str = "secure aggregation") -> Exception:
        """The error to raise. The input is dropped."""
        self.forget()
        return self._refuse(f"{rule}: {reason}")

    def _begin(self, name: str, terms: Terms) -> SignedKey | None:
        """None if the site holds nothing that is in these terms."""
        if self._buffered and self._buffered[1] in terms.members:
            self._held, self._member = self._buffered
        held = self._held
        if held is None or self._member not in terms.members:
            return None
        is_its_round = terms.round >= held.round if held.may_be_late else terms.round == held.round
        if not is_its_round or terms.run != held.run or terms.purpose not in held.encoders:
            raise self.refusal("the master asks for another sum than the one that the site has worked for")
        identities = [self._identity(member.identity) for member in terms.members]
        self._check_identities(identities, terms, held)

        context = digest([LABEL, name.encode(), terms.pack(), b"" if held.may_be_late else held.model, held.settings])
        attempt = self._attempt = _Attempt(
            name,
            terms,
            context,
            identities,
            place=terms.members.index(self._member),
            key=X25519PrivateKey.generate(),
            sealing=X25519PrivateKey.generate() if terms.min_sites else None,
            seed=secrets.token_bytes(32),
            expects="shares" if terms.min_sites else "uploads",
        )
        self._consult_openings(*self._opening(attempt, held), record=False)  # no upload is made in vain
        key = attempt.key.public_key().public_bytes_raw()
        sealing = attempt.sealing.public_key().public_bytes_raw() if attempt.sealing else b""
        signature = self._key.sign(context + key + sealing, _SIGNATURE)
        return SignedKey(key=key.hex(), sealing=sealing.hex() or None, signature=signature.hex())

    def _identity(self, identity: str) -> ec.EllipticCurvePublicKey:
        try:
            key = load_der_public_key(bytes.fromhex(identity))
            if isinstance(key, ec.EllipticCurvePublicKey):
                return key
        except (ValueError, UnsupportedAlgorithm):
            pass
        raise self.refusal("the sum has a site whose identity is no key")

    def _check_identities(self, identities: Sequence[ec.EllipticCurvePublicKey], terms: Terms, held: Input) -> None:
        if terms.min_sites != held.min_sites:
            raise self.refusal("the master's terms do not have the job's round.min_sites")
        if 2 * terms.fewest <= len(identities):  # two halves could each sign a list of survivors
            raise self.refusal(f"round.min_sites must be over half of the sum's {len(identities)} sites")
        names = set(map(fingerprint, identities))
        needed = max(MIN_SITES, terms.min_sites or 0)
        if len(names) < max(needed, len(identities)) or terms.fewest < MIN_SITES:
            found = min(len(names), terms.fewest)
            raise self.refusal(f"a sum needs at least {needed} sites, each once, and this one has {found}")
        strangers = names - self._peers if self._peers else set()
        if strangers:
            raise self.refusal(f"the sum has a site with the unknown fingerprint {min(strangers)}", "policy.peers")

    def _check_keys(self, attempt: _Attempt, keys: Sequence[SignedKey]) -> Pairs:
        agreed = set()
        try:
            for identity, signed in zip(attempt.identities, keys, strict=True):
                if not _has_signed(identity, signed.signature, attempt.context + signed.public):
                    raise ValueError("not signed")
                agreed.add(agree(attempt.key, signed.key))
            if keys[attempt.place].key != attempt.key.public_key().public_bytes_raw().hex():
                raise ValueError("an earlier key of this site")
        except ValueError:
            raise self.refusal(
                "a site has not signed the key that the master gives for it. The key is forged, or that site has "
                "received another model, other settings or other terms"
            ) from None
        # A key can be spelled in several ways, so what counts is the secret that it gives.
        if len(agreed) < len(keys):
            raise self.refusal("two sites of the sum have signed the same key, so one of them has copied it")
        return Pairs(attempt.name, attempt.terms, keys)

    def _deal(self, attempt: _Attempt, keys: Sequence[SignedKey]) -> list[str]:
        assert attempt.sealing is not None
        attempt.expects = "uploads"
        attempt.pairs = self._check_keys(attempt, keys)
        try:
            attempt.shares = Shares(attempt.pairs, attempt.place, attempt.sealing)
        except ValueError:
            raise self.refusal("a site of the sum has no key for its shares, or has copied another's") from None
        return attempt.shares.deal(attempt.seed, attempt.key, attempt.terms.fewest)

    def _upload(self, attempt: _Attempt, step: Step, held: Input) -> np.ndarray:
        attempt.expects = "confirmations" if attempt.shares else "seeds"
        pairs = attempt.pairs or self._check_keys(attempt, step.keys or [])
        try:
            if attempt.shares:
                attempt.shares.take(step.sealed or [])
        except ValueError:
            raise self.refusal("the master has withheld or changed the shares that a site has dealt") from None
        try:
            words = held.encoders[attempt.terms.purpose](attempt.terms)
        except Misfit as misfit:
            raise self.refusal(str(misfit)) from None
        others = (other for other in range(len(attempt.identities)) if other != attempt.place)
        masks: list[Mask] = [pairs.mask(attempt.key, attempt.place, other) for other in others]
        add_masks(words, attempt.terms.head, [*masks, (attempt.seed, 1)])
        return words

    def _confirm(self, attempt: _Attempt, named: Sequence[int], held: Input) -> str:
        """Sign the survivors, and keep just the shares that belong to that list."""
        assert attempt.pairs is not None and attempt.shares is not None
        self._attempt = None
        terms = attempt.terms
        survivors = set(named).intersection(range(len(terms.members)))
        if len(survivors) < max(terms.fewest, len(named)) or attempt.place not in survivors:
            raise self.refusal(f"the survivors must be at least {terms.fewest} members, each once, with this site")
        purpose, subject, opening = self._opening(attempt, held, survivors)
        self._consult_openings(purpose, subject, opening, record=False)
        listed = json.dumps(sorted(survivors)).encode()
        statement = digest([b"survivors", attempt.context, attempt.pairs.digest, listed])
        identities = [member.identity if place in survivors else "" for place, member in enumerate(terms.members)]
        shares = attempt.shares.choose(survivors)
        pledge = Pledge(attempt.name, purpose, subject, opening, statement.hex(), terms.fewest, identities, shares)
        self._openings.pledge(terms.run, terms.purpose, pledge)
        return self._key.sign(statement, _SIGNATURE).hex()

    def _give_up_shares(self, attempt: str, confirmations: Mapping[int, str]) -> list[str] | None:
        """Over half of the members must have signed the site's own list, so no other list can get as far."""
        pledge = self._openings.pledged(attempt)
        if pledge is None:
            return None
        statement = bytes.fromhex(pledge.statement)
        signers = sum(
            _has_signed(self._identity(identity), confirmations[place], statement)
            for place, identity in enumerate(pledge.identities)
            if identity and place in confirmations
        )
        if signers < pledge.needed:
            raise self.refusal(
                f"only {signers} sites have signed the survivors that this site was told, and it takes {pledge.needed}"
            )
        self._consult_openings(pledge.purpose, pledge.subject, pledge.opening, record=True)
        return pledge.shares

    def _opening(self, attempt: _Attempt, held: Input, survivors: Collection[int] = ()) -> tuple[str, str, Opening]:
        """The sum's purpose and subject, and what the site records. Without `survivors`, all members are in it."""
        terms = attempt.terms
        places = survivors or range(len(terms.members))
        sites = {fingerprint(attempt.identities[place]): terms.members[place].tag for place in places}
        # The site's tag stays the same in other circumstances, so only the site itself can notice another input then.
        sites[fingerprint(attempt.identities[attempt.place])] += digest(held.content).hex()
        fields = {"slots", "values", "settled"}
        if held.is_buffered:  # the round decides its discount
            fields.add("round")
        form = json.dumps(terms.model_dump(include=fields), sort_keys=True)
        # A round may fall short once its scale is open. The next one has the same model, and needs a scale of its own.
        purpose = f"{SCALE} {terms.round}" if terms.purpose == SCALE else terms.purpose
        subject = digest([held.data.encode(), held.model]).hex()
        return purpose, subject, Opening(sites, digest([form.encode()]).hex())

    def _consult_openings(self, purpose: str, subject: str, wanted: Opening, record: bool) -> None:
        if reason := self._openings.objection(purpose, subject, wanted, record):
            advice = self._advice.format(record=self._openings.path(purpose, subject))
            raise self.refusal(f"{reason}. The difference of the two would show single sites. {advice}")
