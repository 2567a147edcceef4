"""The layers of a recorded network. Each can compute any box of its output, and none knows its input's size.

A tensor's *extent* is the size of its last axes, as many as the network has spatial ones. Boxes lie in that.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cascade_dask.geometry import Box, Shape

_LAYOUTS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}
_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


def fastest_layout(ndim: int) -> torch.memory_format:
    """The memory layout in which convolutions over so many spatial axes are fastest."""
    return _LAYOUTS[ndim]


def laid_out(weight: Tensor, layout: torch.memory_format) -> Tensor:
    """A convolution's weight in a memory layout."""
    # With one input channel both layouts look contiguous, and only a copy gets the strides by which torch tells them.
    if weight.is_contiguous(memory_format=layout) and weight.shape[1] > 1:
        return weight
    return weight.to(memory_format=layout, copy=True)


def last_axes(slices: Iterable[slice | int]) -> Any:
    """The index that applies `slices` to a tensor's last axes."""
    return (..., *slices)


class Part(NamedTuple):
    """The `values` in a `box` of a tensor."""

    values: Tensor
    box: Box

    def cut(self, box: Box) -> Part:
        if box == self.box:
            return self
        return Part(self.values[last_axes(box.within(self.box))], box)


@dataclass(frozen=True)
class Slot:
    """Stands in a call's arguments for the layer's input with this index."""

    index: int


def replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Nested arguments, with `replace` applied to each."""
    if type(value) in (list, tuple):
        return type(value)(replaced(item, replace) for item in value)
    if type(value) is dict:
        return {key: replaced(item, replace) for key, item in value.items()}
    return replace(value)


@dataclass(frozen=True, eq=False)
class Call:
    """A call of one of torch's functions. If it `writes_input`, it works in place on its first one."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    writes_input: bool = False

    def on(self, inputs: Sequence[Part]) -> Tensor:
        def filled(value: Any) -> Any:
            return inputs[value.index].values if isinstance(value, Slot) else value

        result: Tensor = self.function(*replaced(self.args, filled), **replaced(self.kwargs, filled))
        return result


class Layer(ABC):
    """A step from some tensors to one."""

    owns_output = True
    """Whether its output shares no memory with another layer's, so that the next may overwrite it."""

    @property
    def writes_input(self) -> bool:
        """Whether it overwrites its first input."""
        return False

    @abstractmethod
    def needs(self, box: Box, extent: Shape) -> Box:
        """The box of an input of `extent` that is needed for `box` of the output."""

    @abstractmethod
    def run(self, inputs: Sequence[Part], box: Box) -> Tensor:
        """`box` of the output. Each input holds just what `needs` asks."""


@dataclass(frozen=True, eq=False)
class Whole(Layer):
    """Any call that is not understood. It gets all of its inputs, so the layers before it are computed in full."""

    call: Call

    owns_output = False

    @property
    def writes_input(self) -> bool:
        return self.call.writes_input

    def needs(self, box: Box, extent: Shape) -> Box:
        return Box.of(extent)

    def run(self, inputs: Sequence[Part], box: Box) -> Tensor:
        return self.call.on(inputs)[last_axes(box.slices)]


@dataclass(frozen=True, eq=False)
class Pointwise(Layer):
    """A call that mixes no voxels. An input that has one voxel along an axis is broadcast."""

    call: Call
    owns_output: bool = True

    @property
    def writes_input(self) -> bool:
        return self.call.writes_input

    def needs(self, box: Box, extent: Shape) -> Box:
        for axis, length in enumerate(extent):
            if length == 1:
                box = box.along(axis, 0, 1)
        return box

    def run(self, inputs: Sequence[Part], box: Box) -> Tensor:
        return self.call.on(inputs)


@dataclass(frozen=True, eq=False)
class BatchNorm(Pointwise):
    """A batch norm in eval mode. Its `settings` are its mean, variance, epsilon, scale and bias."""

    settings: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Concatenation(Pointwise):
    """Inputs with these numbers of `channels`, joined along that axis."""

    channels: Shape = ()


class _Windowed(Layer):
    """A layer whose output comes from a window of its input, which is padded where it passes the edges."""

    mode: str = "constant"
    value: float | None = None

    @abstractmethod
    def window(self, box: Box) -> Box:
        """The window for `box` of the output."""

    def needs(self, box: Box, extent: Shape) -> Box:
        return _source_of(self.window(box), extent, self.mode)

    def _read(self, inputs: Sequence[Part], box: Box) -> Tensor:
        return _padded(inputs[0], self.window(box), self.mode, self.value)


@dataclass(frozen=True, eq=False)
class Shift(_Windowed):
    """Padding, or with negative widths cropping: the output starts `before` voxels before the input."""

    before: Shape
    mode: str = "constant"
    value: float | None = None

    owns_output = False

    def run(self, inputs: Sequence[Part], box: Box) -> Tensor:
        return self._read(inputs, box)

    def window(self, box: Box) -> Box:
        lo, hi = (tuple(n - width for n, width in zip(corner, self.before, strict=True)) for corner in box)
        return Box(lo, hi)


@dataclass(frozen=True, eq=False)
class Convolution(_Windowed):
    """A convolution. It pads only at the edges of the whole tensor, with `padding` zeros before the first voxel."""

    weight: Tensor
    bias: Tensor | None
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    def run(self, inputs: Sequence[Part], box: Box) -> Tensor:
        return self.without_padding(self._read(inputs, box))

    def without_padding(self, values: Tensor) -> Tensor:
        """The convolution of `values` wherever the kernel fits."""
        ndim = len(self.stride)
        values = values.to(self.weight.dtype).contiguous(memory_format=fastest_layout(ndim))
        if values.is_cpu and torch.backends.mkldnn.is_available():
            # Left to choose, torch takes a kernel that is several times slower for a volume with few channels.
            return torch.mkldnn_convolution(
                values, self.weight, self.bias, (0,) * ndim, self.stride, self.dilation, self.groups
            )
        return _CONVOLUTIONS[ndim](values, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)

    def window(self, box: Box) -> Box:
        lo, hi = [], []
        for axis, (stride, padding) in enumerate(zip(self.stride, self.padding, strict=True)):
            span = (self.weight.shape[2 + axis] - 1) * self.dilation[axis] + 1
            lo.append(box.lo[axis] * stride - padding)
            hi.append((box.hi[axis] - 1) * stride - padding + span)
        return Box(tuple(lo), tuple(hi))


@dataclass(frozen=True, eq=False)
class Interleaved(_Windowed):
    """A convolution of which each output voxel holds, in its channels, a whole `cell` of this layer's output.

    It stands for one that has `padding`, and whose input has each voxel repeated `repeats` times.
    """

    convolution: Convolution
    cell: Shape
    repeats: Shape
    padding: Shape

    def run(self, inputs: Sequence[Part], box: Box) -> Tensor:
        cells = self.convolution.without_padding(self._read(inputs, box))
        ndim = len(self.cell)
        counts = cells.shape[2:]
        # From (batch, *counts, *cell, channels), each axis of the cell goes behind its axis of counts.
        cells = cells.movedim(1, -1).unflatten(-1, (*self.cell, -1))
        order = [axis for first in range(1, 1 + ndim) for axis in (first, first + ndim)]
        shape = Box.of(counts).scale(self.cell).hi
        values: Tensor = cells.permute(0, *order, -1).reshape(len(cells), *shape, -1).movedim(-1, 1)
        first = zip(self.window(box).lo, self.repeats, self.padding, strict=True)
        return _cut(values, tuple(n * times + width for n, times, width in first), box)

    def window(self, box: Box) -> Box:
        lo, hi = [], []
        for axis, (side, times, width) in enumerate(zip(self.cell, self.repeats, self.padding, strict=True)):
            first = (box.lo[axis] - width) // times
            count = math.ceil((box.hi[axis] - width - first * times) / side)
            lo.append(first)
            hi.append(first + (count - 1) * self.convolution.stride[axis] + self.convolution.weight.shape[2 + axis])
        return Box(tuple(lo), tuple(hi))


class Resampling(NamedTuple):
    """Along one axis, output `n` needs the inputs from `(n * down - before) // up` to `(n * down + after) // up`."""

    down: int
    up: int
    before: int
    after: int


@dataclass(frozen=True, eq=False)
class Resampled(Layer):
    """Pooling, upsampling or a transposed convolution. The call runs as it is on a window, whose rim is cut off."""

    call: Call
    axes: tuple[Resampling, ...]

    def needs(self, box: Box, extent: Shape) -> Box:
        lo, hi = [], []
        for first, stop, length, (down, up, before, after) in zip(box.lo, box.hi, extent, self.axes, strict=True):
            start = min(max((first * down - before) // up, 0), length - 1)
            lo.append(start - start % down)
            hi.append(min(((stop - 1) * down + after) // up + 1, length))
        return Box(tuple(lo), tuple(hi))

    def run(self, inputs: Sequence[Part], box: Box) -> Tensor:
        origin = tuple(n // axis.down * axis.up for n, axis in zip(inputs[0].box.lo, self.axes, strict=True))
        return _cut(self.call.on(inputs), origin, box)


class Repeated(Resampled):
    """Upsampling that repeats each voxel."""


def _cut(values: Tensor, origin: Shape, box: Box) -> Tensor:
    """`box` of a tensor, from `values` whose first voxel lies at `origin`."""
    return values[last_axes(slice(lo - at, hi - at) for lo, hi, at in zip(box.lo, box.hi, origin, strict=True))]


def _source_of(box: Box, extent: Shape, mode: str) -> Box:
    """The voxels of a tensor from which `box` is made, which may pass its edges and is then padded in `mode`."""
    lo, hi = [], []
    for first, stop, length in zip(box.lo, box.hi, extent, strict=True):
        mirrored_before, mirrored_after = (-first, stop - length) if mode == "reflect" else (0, 0)
        lo.append(max(min(first, length - 1 - max(mirrored_after, 0)), 0))
        hi.append(min(max(stop, 1 + max(mirrored_before, 0)), length))
    return Box(tuple(lo), tuple(hi))


def _padded(part: Part, box: Box, mode: str, value: float | None) -> Tensor:
    """`box` of a tensor, from the `part` of it that `_source_of` asks."""
    outer = part.box.union(box)
    if outer != part.box:
        widths = []
        for axis in reversed(range(len(box.lo))):
            widths += [part.box.lo[axis] - outer.lo[axis], outer.hi[axis] - part.box.hi[axis]]
        part = Part(functional.pad(part.values, widths, mode, value), outer)
    return part.cut(box).values
