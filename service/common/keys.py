"""A node's keys: the private key that it signs with, and the public keys whose signatures it accepts."""

import codecs
import hashlib
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from hlokiln.errors import ServiceError
from hlokiln.format import container
from hlokiln.runtime import signatures
from hlokiln.runtime.artifact import signed_subject

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Keys:
    """Signs what a node stores, and checks what it reads. With no keys, it signs nothing and accepts everything."""

    trusted: frozenset[str] = frozenset()
    private: Ed25519PrivateKey | None = field(default=None, repr=False)
    is_temporary: bool = False
    """Whether the private key was made for this process, so that no other trusts it."""

    @classmethod
    def of_node(cls, signing_key: Path | None, compiles: bool) -> Self:
        """Return the keys that `--signing-key` and `HLOKILN_TRUSTED_KEYS` give. A node always trusts its own key."""
        trusted = signatures.trusted_keys()
        if signing_key:
            private = read(signing_key)
        elif not trusted:
            return cls()
        elif compiles:
            raise ServiceError(f"{signatures.VARIABLE} is set, so a node that has workers needs --signing-key")
        else:
            _log.warning("without --signing-key, this node cannot pin, and no other node will know its jobs")
            private = Ed25519PrivateKey.generate()
        return cls(trusted | {public_key(private)}, private, is_temporary=not signing_key)

    def signature(self, subject: str, data: bytes) -> str | None:
        if self.private is None:
            return None
        return signatures.signature_text(public_key(self.private), self.private.sign(signatures.message(subject, data)))

    def accepts(self, subject: str, data: bytes, signature: str | None) -> bool:
        return not self.trusted or signatures.is_trusted(subject, data, signature, self.trusted)

    def signed(self, subject: str, data: bytes) -> bytes:
        """Return the data with this node's signature in it."""
        signature = self.signature(subject, data)
        return signatures.attach(data, signature) if signature else data

    def verified(self, subject: str, signed: bytes | None) -> bytes | None:
        """Return the data that `signed` was given for this subject, or None unless a trusted key signed it."""
        if signed is None:
            return None
        data, signature = signatures.detach(signed)
        return data if self.accepts(subject, data, signature) else None

    def signed_artifact(self, artifact: bytes) -> bytes:
        """Return an artifact's bytes with this node's signature, in place of any other."""
        if self.private is None:
            return artifact
        manifest, _ = signatures.detach(container.encoded_manifest(artifact))
        return container.with_manifest(artifact, self.signed(signed_subject(artifact), manifest))


NO_KEYS = Keys()


def subject_with(name: str, data: bytes) -> str:
    """Return a subject that also covers `data`, for a signature that is kept in another piece of data."""
    return f"{name} {hashlib.sha256(data).hexdigest()}"


def public_key(private: Ed25519PrivateKey) -> str:
    return signatures.public_key_text(private.public_key().public_bytes_raw())


def create(path: Path) -> Ed25519PrivateKey:
    """Make a private key, and write it to a new file that only its owner can read."""
    private = Ed25519PrivateKey.generate()
    text = private.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(text)
    except FileExistsError:
        raise ServiceError(f"{path} exists already, and a key is never overwritten") from None
    return private


def read(path: Path) -> Ed25519PrivateKey:
    try:
        private = serialization.load_pem_private_key(path.read_bytes().removeprefix(codecs.BOM_UTF8), None)
    except OSError as error:
        raise ServiceError(f"cannot read the signing key {path}: {error.strerror}") from error
    except (ValueError, TypeError, UnsupportedAlgorithm):
        private = None
    if not isinstance(private, Ed25519PrivateKey):
        raise ServiceError(f"{path} is not an unencrypted Ed25519 private key in PEM; `hlokiln key create` makes one")
    return private
