"""A site's half of a secure sum. It takes the master for a liar, and checks each step before anything leaves."""

import json
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import load_der_public_key

from fedloom.errors import InputError
from fedloom.secure.editions import edition
from fedloom.secure.figures import Misfit
from fedloom.secure.masks import Parts, add_masks, digest, secret_digest
from fedloom.secure.messages import MIN_SITES, Answer, Member, SignedKey, Step, Terms
from fedloom.secure.record import Opening, Openings
from fedloom.system.keys import Key, fingerprint, key_pem, public_der

_SIGNATURE = ec.ECDSA(hashes.SHA256())
_LABEL = b"fedloom secure sum 1"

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
    #: Names the job, so that the master cannot compare the site's inputs to two jobs.
    job: bytes = b""


@dataclass
class _Attempt:
    name: str
    terms: Terms
    context: bytes
    identities: list[ec.EllipticCurvePublicKey]
    #: Dropped at the upload, since one mask on two uploads would give away their difference.
    key: X25519PrivateKey | None
    #: Of the own mask, once there has been an upload.
    seed: bytes | None = None


def _derive(secret: bytes, info: Iterable[bytes]) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, digest([_LABEL, *info])).derive(secret)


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
        self._advice = advice
        self._refuse = refuse
        self._peers = {*peers, fingerprint(key.public_key())} if peers else None
        self._secret = _derive(key_pem(key), [b"tags"])
        self._content_key = _derive(key_pem(key), [b"content"])
        self._held: Input | None = None
        self._member: Member | None = None
        self._attempt: _Attempt | None = None

    def tag(self, *parts: bytes) -> bytes:
        """A hash that only this site can make, so that no guess at the parts can be tested against it."""
        keyed = hmac.HMAC(self._secret, hashes.SHA256())
        keyed.update(digest(parts))
        return keyed.finalize()

    def forget(self) -> None:
        self._held = None
        self._member = None
        self._attempt = None

    def hold(self, held: Input) -> Member:
        cohort = digest(client.encode() for client in held.cohort)
        request = self.tag(held.job, held.model, cohort)
        content = self.tag(secret_digest(self._content_key, held.content))
        number = edition(self._openings.folder.with_name("inputs"), request, content.hex())
        tag = self.tag(request, str(number).encode())
        member = Member(identity=public_der(self._key.public_key()).hex(), cohort=cohort.hex(), tag=tag.hex())
        self._held = held
        self._member = member
        self._attempt = None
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
        held = self._held
        attempt = self._attempt
        if held is None:
            return Answer(), None
        if step.terms:
            is_member = self._member in step.terms.members
            return Answer(key=self._new_key(step.attempt, step.terms, held) if is_member else None), None
        if attempt is None or attempt.name != step.attempt:
            return Answer(), None
        if step.keys is not None and attempt.key:
            return Answer(uploads=True), self._upload(attempt, step.keys, held)
        if step.keys is None and attempt.seed:
            self._consult_openings(attempt, held, record=True)
            return Answer(seed=attempt.seed.hex()), None
        return Answer(), None

    def refusal(self, reason: str, rule: str = "secure aggregation") -> Exception:
        """The error to raise. The input is dropped."""
        self.forget()
        return self._refuse(f"{rule}: {reason}")

    def _new_key(self, name: str, terms: Terms, held: Input) -> SignedKey:
        if (terms.run, terms.round) != (held.run, held.round) or terms.purpose not in held.encoders:
            raise self.refusal("the master asks for another sum than the one that the site has worked for")
        identities = [self._identity(member) for member in terms.members]
        names = set(map(fingerprint, identities))
        if len(names) < max(MIN_SITES, len(identities)):
            raise self.refusal(f"a sum needs at least {MIN_SITES} sites, each once, and this one has {len(names)}")
        strangers = names - self._peers if self._peers else set()
        if strangers:
            raise self.refusal(f"the sum has a site with the unknown fingerprint {min(strangers)}", "policy.peers")
        context = digest([_LABEL, name.encode(), terms.pack(), held.model, held.settings])
        key = X25519PrivateKey.generate()
        self._attempt = _Attempt(name, terms, context, identities, key)
        self._consult_openings(self._attempt, held, record=False)  # so that no upload is made in vain
        public = key.public_key().public_bytes_raw()
        return SignedKey(key=public.hex(), signature=self._key.sign(context + public, _SIGNATURE).hex())

    def _identity(self, member: Member) -> ec.EllipticCurvePublicKey:
        try:
            key = load_der_public_key(bytes.fromhex(member.identity))
            if isinstance(key, ec.EllipticCurvePublicKey):
                return key
        except (ValueError, UnsupportedAlgorithm):
            pass
        raise self.refusal("the sum has a site whose identity is no key")

    def _upload(self, attempt: _Attempt, keys: Sequence[SignedKey], held: Input) -> np.ndarray:
        private = attempt.key
        attempt.key = None
        assert private is not None
        seeds = self._pairwise_seeds(attempt, private, keys)
        try:
            words = held.encoders[attempt.terms.purpose](attempt.terms)
        except Misfit as misfit:
            raise self.refusal(str(misfit)) from None
        # Without a mask of its own, an upload that the master calls late could be opened by the other sites' sum.
        attempt.seed = secrets.token_bytes(32)
        add_masks(words, attempt.terms.head, [*seeds, (attempt.seed, 1)])
        return words

    def _pairwise_seeds(
        self, attempt: _Attempt, private: X25519PrivateKey, keys: Sequence[SignedKey]
    ) -> list[tuple[bytes, int]]:
        """For each other site: the seed of the mask that the two share, and its sign at this site."""
        own = (public_der(self._key.public_key()), private.public_key().public_bytes_raw())
        seeds = []
        agreed = set()
        try:
            for identity, signed in zip(attempt.identities, keys, strict=True):
                public = bytes.fromhex(signed.key)
                identity.verify(bytes.fromhex(signed.signature), attempt.context + public, _SIGNATURE)
                shared = private.exchange(X25519PublicKey.from_public_bytes(public))
                agreed.add(shared)
                other = (public_der(identity), public)
                if other[0] != own[0]:
                    first, second = sorted([own, other])
                    seeds.append((_derive(shared, [attempt.context, *first, *second]), 1 if first == own else -1))
        except (InvalidSignature, ValueError):
            raise self.refusal(
                "a site has not signed the key that the master gives for it. The key is forged, or that site has "
                "received another model, other settings or other terms"
            ) from None
        # A key can be spelled in several ways, so what counts is the secret that it gives.
        if len(agreed) < len(keys):
            raise self.refusal("two sites of the sum have signed the same key, so one of them has copied it")
        return seeds

    def _consult_openings(self, attempt: _Attempt, held: Input, record: bool) -> None:
        terms = attempt.terms
        members = zip(attempt.identities, terms.members, strict=True)
        sites = {fingerprint(identity): member.tag for identity, member in members}
        form = json.dumps(terms.model_dump(include={"slots", "values", "settled"}), sort_keys=True)
        subject = digest([held.data.encode(), held.model]).hex()
        wanted = Opening(sites, digest([form.encode()]).hex())
        if reason := self._openings.objection(terms.purpose, subject, wanted, record):
            advice = self._advice.format(record=self._openings.path(terms.purpose, subject))
            raise self.refusal(f"{reason}. The difference of the two would show single sites. {advice}")
