"""The desktop's side of runtime/edgemp_frame.h."""

import re
import zlib

START = b"\xc1"
END = b"\xc0"
ESCAPE = b"\xdb"

_SPECIAL = re.compile(b"[" + START + END + ESCAPE + b"]")
_ESCAPED = re.compile(ESCAPE + b"(.)", re.DOTALL)


def encode(content: bytes) -> bytes:
    body = content + _checksum(content)
    return START + _SPECIAL.sub(lambda match: ESCAPE + _flipped(match[0]), body) + END


class Decoder:
    def __init__(self) -> None:
        self._pending = bytearray()

    @property
    def inside_frame(self) -> bool:
        return bool(self._pending)

    def feed(self, received: bytes) -> list[bytes | None]:
        """Return the content of each frame that these bytes end, or None for a damaged one."""
        *endings, rest = received.split(END)
        frames = []
        for ending in endings:
            frames.append(_decode(bytes(self._pending) + ending))
            self._pending.clear()
        if START in rest or self.inside_frame:
            self._pending += rest[max(rest.rfind(START), 0) :]
        return frames


def _decode(received: bytes) -> bytes | None:
    _, start, escaped = received.rpartition(START)
    body = _ESCAPED.sub(lambda match: _flipped(match[1]), escaped)
    content, checksum = body[:-4], body[-4:]
    whole = start and content and len(content) % 4 == 0
    return content if whole and checksum == _checksum(content) else None


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")


def _flipped(byte: bytes) -> bytes:
    return bytes([byte[0] ^ 0x20])
