"""Cursors, checkpoints and handles.

They are encrypted and not only signed: stamps are consecutive within a pass, so two readable ones would tell an owner
how many rows the others have.
"""

import base64
import os
import struct
import zlib
from typing import NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

_NONCE = 6  # so that an equal token does not show that nobody else has written


class BadSealError(Exception):
    """Altered, cut short, or issued for something else."""


class ForeignSealError(BadSealError):
    """Whole, but issued by another store."""


class MisdirectedSealError(BadSealError):
    """Whole, and this store's, but issued for something else."""


class Contents(NamedTuple):
    numbers: tuple[int, ...]
    rest: bytes


class Cursors:
    def __init__(self, store_id: str, secret: bytes) -> None:
        self._issuer = bytes.fromhex(store_id)[:6]
        self._cipher = AESSIV(secret)

    def seal(self, purpose: object, *numbers: int, rest: bytes = b"") -> str:
        """`purpose` names all that the token is good for: its kind, feed, owner and query."""
        plain = os.urandom(_NONCE) + struct.pack(f">B{len(numbers)}q", len(numbers), *numbers) + rest
        return _text(self._issuer + self._cipher.encrypt(plain, [msgspec.json.encode(purpose)]))

    def open(self, purpose: object, token: str) -> Contents:
        try:
            sealed = base64.urlsafe_b64decode(token + "==")[:-4]
            if len(sealed) < 24 or _text(sealed) != token:
                raise BadSealError
            if not sealed.startswith(self._issuer):
                raise ForeignSealError
            plain = self._cipher.decrypt(sealed[len(self._issuer) :], [msgspec.json.encode(purpose)])[_NONCE:]
        except InvalidTag:
            raise MisdirectedSealError from None
        except ValueError:
            raise BadSealError from None
        return Contents(struct.unpack_from(f">{plain[0]}q", plain, 1), plain[1 + 8 * plain[0] :])


def _text(sealed: bytes) -> str:
    # The checksum tells damage from another store's token, which we have no key for.
    return base64.urlsafe_b64encode(sealed + zlib.crc32(sealed).to_bytes(4)).rstrip(b"=").decode()
