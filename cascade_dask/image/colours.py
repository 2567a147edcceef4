"""Marks that were saved with several channels: grey as RGB, colours, or paint on a transparent layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image.image import Image
from cascade_dask.image.source import Array, Source
from cascade_dask.image.tiles import stored_tiles, tile_shape

_BLACK, _WHITE = 0x000000, 0xFFFFFF
# Four paints with soft edges have this many shades at most. A photograph has more.
_MOST_COLOURS = 1024


@dataclass(frozen=True)
class Colours(Source):
    """A picture of `channels` channels as one. Its `reading` is one of:

    - "grey": the value that all the colour channels share, or that the only used one holds;
    - "layer": 255 wherever it is not transparent;
    - "colour": 0xRRGGBB, or 0 where it is transparent. `colours` are those other than 0.
    """

    picture: Source
    channels: int
    reading: str
    dtype: np.dtype[Any]
    is_layer: bool = False
    colours: Sequence[int] = ()

    @classmethod
    def of(cls, picture: Image) -> Colours:
        """`picture` as one channel. All of it is read, and it is refused if its background cannot be told."""
        name = picture.location
        one_channel = "Save the marks as one channel of whole numbers, with 0 for the background."
        if picture.channels > 4:
            raise InputError(f"{name} has {picture.channels} channels, so it is no picture of marks. {one_channel}")
        census = _Census.of(picture)
        source = picture.sources[0]
        channels = picture.channels
        is_layer = len(census.alphas) > 1
        is_grey = census.channels_agree or len(census.used_channels) == 1
        if is_grey and not is_layer and (channels != 2 or census.alphas != {0}):
            return cls(source, channels, "grey", picture.dtype)
        # Only in a PNG is the second of two channels sure to be alpha. Elsewhere it may be another class.
        if picture.dtype != np.uint8 or (channels == 2 and not name.lower().endswith(".png")):
            raise InputError(
                f"{name} has {channels} channels of {picture.dtype} that differ, as probabilities do. {one_channel}"
            )
        if is_layer and 0 not in census.alphas:
            raise InputError(f"{name} is partly transparent, but nowhere wholly. {one_channel}")
        if is_layer and len(census.solid) == 1:
            return cls(source, channels, "layer", picture.dtype)
        counts = census.visible if is_layer else census.all_colours
        if len(counts) > _MOST_COLOURS:
            raise InputError(
                f"{name} has over {_MOST_COLOURS:,} colours, as an image has and marks do not. {one_channel}"
            )
        # Black is taken for the background, which must then have no rival.
        if is_layer and (_BLACK in census.solid or _WHITE in census.solid):
            raise InputError(f"{name} has black or white beside other paint and transparent parts. {one_channel}")
        if not is_layer and counts[_WHITE] > counts[_BLACK] > 0:
            raise InputError(f"{name} has colours, black and white, so either may be the background. {one_channel}")
        return cls(source, channels, "colour", np.dtype(np.uint32), is_layer, sorted(counts.keys() - {_BLACK}))

    def read(self, box: Box, channels: Sequence[int]) -> Array:
        colour, alpha = _split(self.picture.read(box, range(self.channels)))
        if self.reading == "grey":
            return np.asarray(colour.max(axis=0, keepdims=True))
        if self.reading == "layer":
            return np.where(alpha == 0, np.uint8(0), np.uint8(255))[None]
        packed = _packed(colour)
        if self.is_layer:
            packed = np.where(alpha == 0, np.uint32(0), packed)
        return packed[None]

    def stored(self, boxes: Sequence[Box], channel: int) -> list[bool]:
        if self.picture.fill:
            return [True] * len(boxes)
        by_channel = [self.picture.stored(boxes, index) for index in range(self.channels)]
        return [any(flags) for flags in zip(*by_channel, strict=True)]


@dataclass
class _Census:
    """The colours and opacities in a picture. Colours are counted only if they have 8 bits a channel.

    `alphas` has the least and the greatest alpha of each tile, and `solid` the colours at the greatest of all.
    """

    channels_agree: bool = True
    used_channels: set[int] = field(default_factory=set)
    alphas: set[float] = field(default_factory=set)
    all_colours: Counter[int] = field(default_factory=Counter)
    visible: Counter[int] = field(default_factory=Counter)
    solid: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, picture: Image) -> _Census:
        census = cls()
        level = picture.levels[0]
        # Only for its `stored`, which asks of every channel.
        anywhere = Colours(picture.sources[0], picture.channels, "grey", picture.dtype)
        tiles = stored_tiles(anywhere, Box.of(level.shape), tile_shape(level.chunks, level.shape))
        for tile in tiles:
            census.add(picture.read(0, tile).reshape(picture.channels, -1))
        if sum(tile.size for tile in tiles) < Box.of(level.shape).size:
            census.add(np.zeros((picture.channels, 1), picture.dtype))
        return census

    def add(self, pixels: Array) -> None:
        """Count `pixels`, which has a row for each channel. Marks come in long runs, so each is looked at once."""
        starts = np.flatnonzero(np.r_[True, (pixels[:, 1:] != pixels[:, :-1]).any(axis=0)])
        lengths = np.diff(starts, append=pixels.shape[1])
        colour, alpha = _split(pixels[:, starts])
        self.channels_agree &= bool((colour == colour[0]).all())
        self.used_channels.update(np.flatnonzero(colour.any(axis=1)).tolist())
        if alpha.max() > max(self.alphas, default=0):
            self.solid.clear()
        self.alphas |= {float(alpha.min()), float(alpha.max())}
        if pixels.dtype == np.uint8:
            packed = _packed(colour)
            self.solid.update(np.unique(packed[alpha == max(self.alphas)])[: _MOST_COLOURS + 1].tolist())
            _count(self.all_colours, packed, lengths)
            _count(self.visible, packed[alpha > 0], lengths[alpha > 0])


def _count(counts: Counter[int], colours: Array, lengths: Array) -> None:
    if len(counts) <= _MOST_COLOURS:
        values, which = np.unique(colours, return_inverse=True)
        counts.update(dict(zip(values.tolist(), np.bincount(which, lengths).astype(int).tolist(), strict=True)))


def _split(pixels: Array) -> tuple[Array, Array]:
    """The colour channels and alpha. RGB is opaque."""
    if len(pixels) == 3:
        return pixels, np.broadcast_to(np.uint8(255), pixels.shape[1:])
    return pixels[:-1], pixels[-1]


def _packed(colour: Array) -> Array:
    """Each colour, or grey value, as 0xRRGGBB."""
    red, green, blue = np.broadcast_to(colour, (3, *colour.shape[1:])).astype(np.uint32)
    return np.asarray(red << 16 | green << 8 | blue)
