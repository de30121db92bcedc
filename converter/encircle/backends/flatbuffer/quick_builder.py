"""Speeds up the flatbuffers library's builder in the methods that every tensor and operator goes through."""

import struct
from typing import Any

import flatbuffers

_OFFSET, _SIGNED_OFFSET = struct.Struct("<I"), struct.Struct("<i")
_WIDEST = 8


class QuickBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """A builder that makes the same bytes in half the time. The library spends some ten calls on each number.

    The buffer is filled from its end, starts as zeros and has a power of two as its length. So rounding `head` down
    both aligns and pads. `struct` checks the numbers' ranges.
    """

    head: int

    def Prepend(self, flags: Any, x: float) -> None:
        self._put(flags.packer_type, x)

    def PrependSlot(self, flags: Any, slot: int, x: float | None, default: float | None) -> None:
        if x != default:
            self.current_vtable[slot] = self._put(flags.packer_type, x)

    def PrependUOffsetTRelative(self, target: int) -> int:
        own_offset = (len(self.Bytes) - self.head + 7) & -4
        return self._put(_OFFSET, own_offset - target)

    def PrependUOffsetTRelativeSlot(self, slot: int, target: int, default: int) -> None:
        if target != default:
            self.current_vtable[slot] = self.PrependUOffsetTRelative(target)

    def StartVector(self, width: int, count: int, alignment: int) -> None:
        self.Prep(max(alignment, _OFFSET.size), width * count)
        self.vectorNumElems = count

    def EndVector(self, count: int | None = None) -> int:
        self.nested = False
        return self._put(_OFFSET, self.vectorNumElems)

    def EndObject(self) -> int:
        """End a table with the distance to its vtable, which tables of the same layout share."""
        self.nested, slots = False, self.current_vtable
        start = self._put(_SIGNED_OFFSET, 0)
        while slots and not slots[-1]:
            slots.pop()
        layout = (2 * len(slots) + 4, start - self.objectEnd, *[slot and start - slot for slot in slots])
        if layout not in self.vtables:
            self.vtables[layout] = [self._put(flatbuffers.packer.voffset, entry) for entry in reversed(layout)][-1]
        _SIGNED_OFFSET.pack_into(self.Bytes, len(self.Bytes) - start, self.vtables[layout] - start)
        return start

    def _put(self, packer: struct.Struct, x: float | None) -> int:
        """Write a number, and return its distance from the end."""
        width = packer.size
        if self.head < _WIDEST or width > self.minalign:
            self.Prep(width, 0)
        self.head = head = (self.head - width) & -width
        packer.pack_into(self.Bytes, head, x)
        return len(self.Bytes) - head


class SharingBuilder(QuickBuilder):
    """A builder that stores equal arrays once."""

    def __init__(self) -> None:
        super().__init__()
        self._arrays: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, array: Any) -> int:
        key = (array.dtype.str, array.tobytes())
        if key not in self._arrays:
            self._arrays[key] = super().CreateNumpyVector(array)
        return self._arrays[key]
