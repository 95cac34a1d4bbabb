"""Verifies a request's body against the checksums in its headers."""

import base64
import hashlib
import re

from fastapi import HTTPException
from starlette.datastructures import Headers

# RFC 9530's headers, and their predecessors. The prefix normalizes the header's value to `algorithm=base64`.
_HEADER_PREFIXES = {b"content-digest": "", b"repr-digest": "", b"digest": "", b"content-md5": "md5="}
_ALGORITHMS = {"sha-256": "sha256", "sha-512": "sha512", "sha": "sha1", "md5": "md5"}
_MEMBER_PATTERN = re.compile(r"\s*([\w-]+)=(:?)([A-Za-z0-9+/]+)=*\2(?:;.*)?\s*")


class BodyDigests:
    def __init__(self, headers: Headers) -> None:
        self._expected = [
            (name.decode().title(), algorithm, digest)
            for name, value in headers.raw
            if name in _HEADER_PREFIXES
            for algorithm, digest in _parse_header(name.decode(), _HEADER_PREFIXES[name] + value.decode("latin-1"))
        ]
        self._hashes = {
            algorithm: hashlib.new(_ALGORITHMS[algorithm], usedforsecurity=False) for _, algorithm, _ in self._expected
        }

    def update(self, chunk: bytes) -> None:
        for body_hash in self._hashes.values():
            body_hash.update(chunk)

    def verify_digests(self) -> None:
        for header_name, algorithm, expected in self._expected:
            actual = base64.b64encode(self._hashes[algorithm].digest()).decode()
            if actual.rstrip("=") != expected:
                raise HTTPException(
                    400, f"the body does not match its {header_name}: the bytes received have {algorithm}=:{actual}:"
                )


def _parse_header(name: str, value: str) -> list[tuple[str, str]]:
    """Returns each supported algorithm with its unpadded base64 digest. Raises if the header has none."""
    members = [_MEMBER_PATTERN.fullmatch(member) for member in value.split(",")]
    digests = [(member[1].lower(), member[3]) for member in members if member and member[1].lower() in _ALGORITHMS]
    if not digests or not all(members):
        raise HTTPException(
            400,
            f"{name.title()} must contain a base64 digest in one of {', '.join(_ALGORITHMS)}, "
            f"as in `Content-Digest: sha-256=:BASE64:`; got {value[:200]!r}",
        )
    return digests
