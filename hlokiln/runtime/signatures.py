"""Ed25519 signatures: whose to trust, how to check one, and where one goes in a piece of data.

A signature is text that names its signer. It covers a *subject* as well as the data, such as the name that the data is
stored under, so signed data cannot be passed off as something else. Only the service makes signatures.
"""

import base64
import functools
import hashlib
import os
import re
import struct
from collections.abc import Callable, Collection

from hlokiln import forks
from hlokiln.errors import InvalidRequest

VARIABLE = "HLOKILN_TRUSTED_KEYS"
FIELD = "signed"
"""The last field of a signed JSON object."""

_SCHEME = "ed25519:"
_PUBLIC_KEY = _SCHEME + "[A-Za-z0-9_-]{43}"
_SIGNATURE = re.compile(_PUBLIC_KEY + " [A-Za-z0-9_-]{86}")
_SIGNATURE_LENGTH = len(_SCHEME) + 43 + 1 + 86
# The text before and after a signature, in a JSON object and after any other data. The second is the header of a zstd
# frame that decoders skip. Releases that know no signatures can therefore read both signed JSON and signed zstd.
_IN_JSON = f',"{FIELD}":"'.encode(), b'"}'
_AFTER_DATA = struct.pack("<II", 0x184D2A50, _SIGNATURE_LENGTH), b""
_REMEMBERED_CHECKS = 1 << 14


def trusted_keys() -> frozenset[str]:
    """Return the public keys in `HLOKILN_TRUSTED_KEYS`. With none, nothing is checked."""
    return _parse_keys(os.environ.get(VARIABLE, "").strip())


def attach(data: bytes, signature: str) -> bytes:
    """Return the data with a signature in it. JSON stays JSON, and zstd stays zstd."""
    is_object = data.startswith(b'{"') and data.endswith(b"}")
    before, after = _IN_JSON if is_object else _AFTER_DATA
    return b"".join([memoryview(data)[: len(data) - is_object], before, signature.encode(), after])


def detach(signed: bytes) -> tuple[bytes, str | None]:
    """Undo `attach`. Data that has no signature is returned as it is, with None."""
    for (before, after), closing in ((_IN_JSON, b"}"), (_AFTER_DATA, b"")):
        start = len(signed) - len(before) - _SIGNATURE_LENGTH - len(after)
        if start >= 0 and signed.startswith(before, start) and signed.endswith(after):
            signature = signed[start + len(before) : len(signed) - len(after)].decode("latin-1")
            if _SIGNATURE.fullmatch(signature):
                return signed[:start] + closing, signature
    return signed, None


def signer(signature: str) -> str:
    """Return the public key that a signature claims to be made with."""
    return signature.partition(" ")[0]


def is_trusted(subject: str, data: bytes, signature: str | None, keys: Collection[str]) -> bool:
    """Return whether one of the public `keys` made this signature, of this data and this subject."""
    if signature is None or not _SIGNATURE.fullmatch(signature) or signer(signature) not in keys:
        return False
    return _is_valid(signature, message(subject, data))


def message(subject: str, data: bytes) -> bytes:
    """Return the bytes that Ed25519 is given. Their prefix holds the version of this scheme."""
    return b"hlokiln signature 1\0" + subject.encode(errors="surrogatepass") + b"\0" + hashlib.sha256(data).digest()


def public_key_text(raw: bytes) -> str:
    return _SCHEME + _encode(raw)


def signature_text(public_key: str, raw: bytes) -> str:
    return f"{public_key} {_encode(raw)}"


@functools.lru_cache(maxsize=4)
def _parse_keys(text: str) -> frozenset[str]:
    keys = [key.strip() for key in text.removesuffix(",").split(",")] if text else []
    for number, key in enumerate(keys, 1):
        if not re.fullmatch(_PUBLIC_KEY, key):  # The item is not quoted, as it may be a private key given by mistake.
            raise InvalidRequest(
                f"item {number} of {VARIABLE} is not a public key; `hlokiln key create` prints one, as {_SCHEME} "
                "and 43 more characters"
            )
    return frozenset(keys)


# A check takes a tenth of a millisecond, which is a large part of a hit, and a process sees the same ones again.
@functools.lru_cache(maxsize=_REMEMBERED_CHECKS)
def _is_valid(signature: str, signed_message: bytes) -> bool:
    public_key, _, encoded = signature.partition(" ")
    raw = _decode(encoded)
    # base64 would let the last character vary.
    return _encode(raw) == encoded and _checker(public_key)(raw, signed_message)


@functools.lru_cache(maxsize=64)
def _checker(public_key: str) -> Callable[[bytes, bytes], bool]:
    with forks.postponed():  # A process that checks no signature does not pay for these imports.
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        key = Ed25519PublicKey.from_public_bytes(_decode(public_key.removeprefix(_SCHEME)))

    def is_valid(raw: bytes, signed_message: bytes) -> bool:
        try:
            key.verify(raw, signed_message)
        except InvalidSignature:
            return False
        return True

    return is_valid


def _decode(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


def _encode(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()
