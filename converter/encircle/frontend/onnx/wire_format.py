"""Swaps the tensors of a serialized model without parsing the rest, so that weights need never be in memory."""

from collections.abc import Callable, Iterator, Sized
from mmap import mmap
from typing import Generic, NamedTuple, TypeVar

from google.protobuf.message import DecodeError

Buffer = bytes | mmap
VARINT, FIXED_64, DELIMITED, FIXED_32 = 0, 1, 2, 5
MAX_DEPTH = 100  # This is protobuf's own limit.

# For each kind of message, these are the numbers of the fields through which a tensor can be reached.
WAYS_TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}


Piece = TypeVar("Piece", bound=Sized)


class Field(NamedTuple):
    number: int
    wire_type: int
    tag: int
    start: int
    end: int


def read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it."""
    value = shift = 0
    while position < end and shift < 70:
        byte = buffer[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise DecodeError("a number does not end")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def header(number: int, length: int) -> bytes:
    """Return the tag and length that come before `length` bytes of field `number`."""
    return varint(number << 3 | DELIMITED) + varint(length)


def fields(buffer: Buffer, position: int, end: int) -> Iterator[Field]:
    """Yield where each field of one message lies: its tag, and the start and end of its content."""
    while position < end:
        key, start = read_varint(buffer, position, end)
        wire_type = key & 7
        if wire_type == DELIMITED:
            length, start = read_varint(buffer, start, end)
            after = start + length
        elif wire_type == VARINT:
            after = read_varint(buffer, start, end)[1]
        elif wire_type in (FIXED_32, FIXED_64):
            after = start + (4 if wire_type == FIXED_32 else 8)
        else:
            raise DecodeError("unknown wire type")
        if key < 8 or after > end:
            raise DecodeError("a field does not fit its message")
        yield Field(key >> 3, wire_type, position, start, after)
        position = after


class TensorSwap(NamedTuple, Generic[Piece]):
    """Enters only the messages that `worth_entering(start, end)` picks, and has `swap` rewrite their tensors."""

    buffer: Buffer
    worth_entering: Callable[[int, int], bool]
    swap: Callable[[int, int], list[bytes | Piece]]

    def pieces(self) -> list[bytes | Piece]:
        """Return the pieces of the new model, to be joined or written in order."""
        return self._rewrite("model", 0, len(self.buffer), depth=0)

    def _rewrite(self, kind: str, start: int, end: int, depth: int) -> list[bytes | Piece]:
        if kind == "tensor":
            return self.swap(start, end)
        if depth > MAX_DEPTH:
            raise DecodeError("nested too deeply")
        ways = WAYS_TO_TENSORS[kind]
        pieces: list[bytes | Piece] = []
        copied = start
        for field in fields(self.buffer, start, end):
            if field.wire_type == DELIMITED and field.number in ways and self.worth_entering(field.start, field.end):
                inner = self._rewrite(ways[field.number], field.start, field.end, depth + 1)
                pieces += [self.buffer[copied : field.tag], header(field.number, sum(map(len, inner))), *inner]
                copied = field.end
        return [*pieces, self.buffer[copied:end]]
