"""Blocks, the groups that they form, and sparse sets of them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from cascade_dask.geometry import Box, Grid, Ints, Shape, by_value


@dataclass(frozen=True)
class Tiling:
    """A level cut into blocks. A group is a box of `per_group` blocks, and one shard of the labels.

    A call area is a box of `per_area` blocks within a group, which may share a call of the detector.
    """

    blocks: Grid
    per_group: Shape
    per_area: Shape

    @property
    def shares_calls(self) -> bool:
        return max(self.per_area) > 1

    @cached_property
    def areas(self) -> Grid:
        """The call areas, over voxels."""
        return Grid(self.blocks.extent, Box.of(self.per_area).scale(self.blocks.cell).hi)

    @property
    def largest_call(self) -> Shape:
        """The shape of a call area, within the level."""
        return tuple(map(min, self.areas.cell, self.blocks.extent))

    def first_areas(self, bits: int, count: int) -> int:
        """The bits of a group's first call areas: as many areas as have `count` bits together, and at least one."""
        if bits.bit_count() <= count:
            return bits
        if not self.shares_calls:
            rest = bits
            for _ in range(count):
                rest &= rest - 1
            return bits ^ rest
        taken = 0
        for area in _area_bits(self.per_group, self.per_area):
            more = taken | bits & area
            if taken and more.bit_count() > count:
                break
            taken = more
        return taken

    @cached_property
    def groups(self) -> Grid:
        """The groups, over voxels."""
        return Grid(self.blocks.extent, Box.of(self.per_group).scale(self.blocks.cell).hi)

    def split(self, ids: Ints) -> tuple[Ints, Ints]:
        """The group of each block, and its place in that group."""
        group, place = np.divmod(self.blocks.indices(ids), self.per_group)
        return self.groups.ids(group), np.asarray(np.ravel_multi_index(tuple(place.T), self.per_group), np.int64)

    def flags(self, bits: int) -> NDArray[np.bool_]:
        packed = np.frombuffer(bits.to_bytes(self.bytes_per_group, "little"), np.uint8)
        return np.unpackbits(packed, bitorder="little").view(bool)

    def ids(self, group: int, bits: int) -> Ints:
        """The blocks of a group whose bits are set."""
        place = np.stack(np.unravel_index(np.flatnonzero(self.flags(bits)), self.per_group), axis=-1)
        return self.blocks.ids(self.groups.indices(np.array([group])) * self.per_group + place)

    @cached_property
    def bytes_per_group(self) -> int:
        return -(-math.prod(self.per_group) // 8)


def _bits(flags: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(flags, axis=None, bitorder="little").tobytes(), "little")


@lru_cache(16)
def _area_bits(per_group: Shape, per_area: Shape) -> list[int]:
    """For each call area of a group, the bits of its blocks."""
    found = []
    for area in Box.of(per_group).tiles(per_area):
        flags = np.zeros(per_group, bool)
        flags[area.slices] = True
        found.append(_bits(flags))
    return found


@dataclass
class BlockSet:
    """A mask. Each group that holds any of its blocks has an integer, with a bit for each block."""

    tiling: Tiling
    bits: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(cls, tiling: Tiling, ids: Ints) -> BlockSet:
        found = cls(tiling)
        group, place = tiling.split(ids)
        for key, members in by_value(group):
            flags = np.zeros(tiling.bytes_per_group * 8, bool)
            flags[place[members]] = True
            found.bits[key] = _bits(flags)
        return found

    @classmethod
    def covering(cls, tiling: Tiling, area: Box) -> BlockSet:
        """The blocks that meet a box of voxels."""
        blocks = area.cells(tiling.blocks.cell)
        groups = tiling.groups.touched(np.array([area.lo]), np.array([area.hi]))
        corner = tiling.groups.indices(groups) * tiling.per_group
        spans = np.hstack([np.clip(edge - corner, 0, tiling.per_group) for edge in blocks])
        found = cls(tiling)
        # Groups are cut in only a few ways, and those cut alike share one integer.
        for _, members in by_value(np.ravel_multi_index(tuple(spans.T), np.tile(tiling.per_group, 2) + 1)):
            flags = np.zeros(tiling.per_group, bool)
            flags[Box.between(*spans[members[0]].reshape(2, -1)).slices] = True
            found.bits.update(dict.fromkeys(groups[members].tolist(), _bits(flags)))
        return found

    def __len__(self) -> int:
        return sum(bits.bit_count() for bits in self.bits.values())

    def __bool__(self) -> bool:
        return bool(self.bits)

    def __sub__(self, other: BlockSet) -> BlockSet:
        left = ((group, bits & ~other.bits.get(group, 0)) for group, bits in self.bits.items())
        return BlockSet(self.tiling, {group: bits for group, bits in left if bits})

    def __and__(self, other: BlockSet) -> BlockSet:
        both = ((group, bits & other.bits.get(group, 0)) for group, bits in self.bits.items())
        return BlockSet(self.tiling, {group: bits for group, bits in both if bits})

    def add(self, other: BlockSet) -> None:
        for group, bits in other.bits.items():
            self.bits[group] = self.bits[group] | bits if group in self.bits else bits

    def only(self, groups: Iterable[int]) -> BlockSet:
        return BlockSet(self.tiling, {group: self.bits[group] for group in groups if group in self.bits})

    def ids(self) -> Ints:
        parts = [self.tiling.ids(group, bits) for group, bits in self.bits.items()]
        return np.sort(np.concatenate([np.empty(0, np.int64), *parts]))

    def bounds(self) -> Box:
        """The least box of block indices that holds them all. There must be one."""
        groups = np.fromiter(self.bits, np.int64)
        places = self.tiling.groups.indices(groups)
        outer = ((places == places.min(axis=0)) | (places == places.max(axis=0))).any(axis=1)
        parts = (
            self.tiling.blocks.indices(self.tiling.ids(group, self.bits[group])) for group in groups[outer].tolist()
        )
        ends = np.array([(part.min(axis=0), part.max(axis=0)) for part in parts])
        return Box.between(ends[:, 0].min(axis=0), ends[:, 1].max(axis=0) + 1)

    def sample(self, count: int, random: np.random.Generator) -> Ints:
        """`count` of the blocks, drawn evenly, without listing them all."""
        groups = sorted(self.bits)
        firsts = np.cumsum([0, *(self.bits[group].bit_count() for group in groups)])
        ranks = random.choice(firsts[-1], count, replace=False)
        for at, members in by_value(np.searchsorted(firsts, ranks, "right") - 1):
            ranks[members] = self.tiling.ids(groups[at], self.bits[groups[at]])[ranks[members] - firsts[at]]
        return ranks

    def holds(self, ids: Ints) -> NDArray[np.bool_]:
        group, place = self.tiling.split(ids)
        held = np.zeros(len(ids), bool)
        for key, members in by_value(group):
            held[members] = self.tiling.flags(self.bits.get(key, 0))[place[members]]
        return held

    def packed(self) -> NDArray[np.uint8]:
        """A row a group: its id, then its bits."""
        size = self.tiling.bytes_per_group + 8
        rows = b"".join((bits << 64 | group).to_bytes(size, "little") for group, bits in self.bits.items())
        return np.frombuffer(rows, np.uint8).reshape(-1, size)

    @classmethod
    def unpacked(cls, tiling: Tiling, rows: NDArray[np.uint8]) -> BlockSet:
        numbers = (int.from_bytes(row.tobytes(), "little") for row in rows)
        return cls(tiling, {number % 2**64: number >> 64 for number in numbers})
