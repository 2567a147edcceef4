"""Tells from a recorded call which kind of layer it is. The names are those of torch's functions and of ATen's."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cascade_dask.detectors.torch.graph.layers import (
    BatchNorm,
    Call,
    Concatenation,
    Convolution,
    Layer,
    Pointwise,
    Repeated,
    Resampled,
    Resampling,
    Shift,
    Slot,
    Whole,
    replaced,
)
from cascade_dask.geometry import Shape

_ELEMENTWISE = re.compile(
    r"[ir]?(add|sub|mul|div|truediv|pow)|neg|abs|exp|log|log1p|sqrt|rsqrt|square|clamp(_min|_max)?|clip|maximum|minimum"
    r"|where|gt|ge|lt|le|relu6?|leaky_relu|[cgs]?elu|silu|mish|softplus|(hard|log)?sigmoid|(hard)?tanh|hardswish|clone"
)
_SAME_VALUES = re.compile(r"(alpha_|feature_)?dropout([123]d)?|contiguous|detach|to|float|type_as")
_ALONG_AN_AXIS = re.compile(r"(log_)?softmax|sum|mean|amax|amin|argmax|(un)?squeeze|select|narrow|slice")
_LINEAR_MODES = ("linear", "bilinear", "trilinear")


def function_name(function: Callable[..., Any]) -> str:
    """Such as "add" for `torch.add`, `Tensor.__add__`, `Tensor.add_` and `aten.add.Tensor`."""
    if function.__name__ == "__get__":  # A property of the tensor.
        function = function.__self__  # type: ignore[attr-defined]
    return function.__name__.partition(".")[0].strip("_")


def parse(call: Call, inputs: Sequence[Tensor], output: Tensor, ndim: int) -> Layer | None:
    """The layer for a call on `inputs` that gave `output`, or None if that equals the first input."""
    name = function_name(call.function)
    if output is inputs[0] and _SAME_VALUES.fullmatch(name) and not _is_training(call):
        return None
    if any(tensor.ndim <= ndim for tensor in (*inputs, output)):
        return Whole(call)
    parser = _Parser(call, inputs, output, ndim)
    for pattern, method in parser.methods():
        if re.fullmatch(pattern, name):
            try:
                _signature(method.__name__).bind(parser, *call.args, **call.kwargs)
            except TypeError:  # Another form of the function.
                break
            return method(*call.args, **call.kwargs)  # type: ignore[no-any-return]
    return Whole(call)


@functools.cache
def _signature(method: str) -> inspect.Signature:
    return inspect.signature(getattr(_Parser, method))


def _is_training(call: Call) -> bool:
    """Whether a dropout is active."""
    return bool(call.kwargs.get("training") or call.kwargs.get("train") or call.args[2:3] == (True,))


class _Parser:
    """A method for each family of functions, with their parameters. A tensor that the input affects is a `Slot`."""

    def __init__(self, call: Call, inputs: Sequence[Tensor], output: Tensor, ndim: int) -> None:
        self.call = call
        self.inputs = inputs
        self.output = output
        self.ndim = ndim
        self.input_extent = tuple(inputs[0].shape[-ndim:])
        self.extent = tuple(output.shape[-ndim:])

    def methods(self) -> list[tuple[str | re.Pattern[str], Callable[..., Any]]]:
        """Each method, after the pattern of its functions' names."""
        is_functional = self.call.function is functional.batch_norm
        methods: list[tuple[str | re.Pattern[str], Callable[..., Any]]] = [
            (_ELEMENTWISE, self.elementwise),
            (_ALONG_AN_AXIS, self.along_an_axis),
            ("to|float|type_as|contiguous|detach", self.conversion),
            ("cat|concat|concatenate", self.concatenation),
            ("getitem", self.indexing),
            ("pad", self.padding),
        ]
        if len(self.inputs) == 1 and self.inputs[0].ndim == self.ndim + 2 and self.call.args[:1] == (Slot(0),):
            methods += [
                ("batch_norm", self.functional_batch_norm if is_functional else self.batch_norm),
                ("prelu", self.prelu),
                (f"conv{self.ndim}d", self.convolution),
                (f"conv_transpose{self.ndim}d", self.transposed_convolution),
                (f"max_pool{self.ndim}d", self.max_pool),
                (f"avg_pool{self.ndim}d", self.average_pool),
                ("interpolate", self.interpolation),
                (f"upsample_nearest{self.ndim}d", self.interpolation),
                (r"upsample_(bi|tri)?linear\dd", self.linear_upsampling),
            ]
        return methods

    def elementwise(self, *args: Any, **kwargs: Any) -> Layer:
        constants: list[Any] = []
        replaced((args, kwargs), constants.append)
        for constant in constants:
            if isinstance(constant, Tensor) and any(length != 1 for length in constant.shape[-self.ndim :]):
                return Whole(self.call)
        return Pointwise(self.call)

    def conversion(self, *args: Any, **kwargs: Any) -> Layer:
        return Pointwise(self.call, owns_output=False)

    def prelu(self, _: Slot, weight: Tensor) -> Layer:
        return Pointwise(self.call)

    def along_an_axis(self, _: Slot, dim: Any, *args: Any, **kwargs: Any) -> Layer:
        if self._is_channel_axis(dim):
            return Pointwise(self.call, owns_output=False)
        if function_name(self.call.function) == "slice" and len(args) == 2 and not kwargs:
            axis = dim % self.output.ndim
            return self.indexing(Slot(0), (*[slice(None)] * axis, slice(*args)))
        return Whole(self.call)

    def concatenation(self, tensors: Sequence[Any], dim: int = 0) -> Layer:
        if not self._is_channel_axis(dim) or not all(isinstance(part, Slot) for part in tensors):
            return Whole(self.call)
        return Concatenation(self.call, channels=tuple(part.shape[1] for part in self.inputs))

    def indexing(self, _: Slot, index: Any) -> Layer:
        """Either some channels, or a box."""
        index = list(index) if isinstance(index, tuple) else [index]
        if not all(item is Ellipsis or type(item) in (int, slice) for item in index):
            return Whole(self.call)
        at = index.index(Ellipsis) if Ellipsis in index else len(index)
        given = [item for item in index if item is not Ellipsis]
        index = [*given[:at], *[slice(None)] * (self.inputs[0].ndim - len(given)), *given[at:]]
        leading, spatial = index[: -self.ndim], index[-self.ndim :]
        if leading[0] != slice(None) or any(type(item) is int or item.step not in (None, 1) for item in spatial):
            return Whole(self.call)
        if all(item == slice(None) for item in spatial):
            return Pointwise(self.call, owns_output=False)
        if all(item == slice(None) for item in leading):
            return Shift(tuple(-item.indices(n)[0] for item, n in zip(spatial, self.input_extent, strict=True)))
        return Whole(self.call)

    def padding(self, _: Slot, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Layer | None:
        if not any(pad):
            return None
        if len(pad) > 2 * self.ndim or mode == "circular" or (mode != "constant" and min(pad) < 0):
            return Whole(self.call)
        before = [*map(int, pad[::2]), *[0] * (self.ndim - len(pad) // 2)]
        return Shift(tuple(reversed(before)), mode, value)

    def functional_batch_norm(
        self,
        _: Slot,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Layer:
        return self.batch_norm(Slot(0), weight, bias, running_mean, running_var, training, momentum, eps)

    def batch_norm(
        self,
        _: Slot,
        weight: Any,
        bias: Any,
        mean: Any,
        variance: Any,
        training: bool,
        __: float,
        eps: float,
        *___: Any,
    ) -> Layer:
        if training or mean is None:
            return Whole(self.call)
        return BatchNorm(self.call, settings=(mean, variance, eps, weight, bias))

    def convolution(
        self,
        _: Slot,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Layer:
        if isinstance(padding, str):
            spans = self._spans(weight.shape[2:], dilation)
            padding = [(span - 1) // 2 for span in spans] if padding == "same" else 0
        return Convolution(weight, bias, self._each(stride), self._each(padding), self._each(dilation), groups)

    def transposed_convolution(
        self,
        _: Slot,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Layer:
        axes = []
        spans = self._spans(weight.shape[2:], dilation)
        for span, step, width in zip(spans, self._each(stride), self._each(padding), strict=True):
            # The window holds an output's inputs, and is long enough to give that output once its padding is cut.
            axes.append(Resampling(1, step, max(span - step - width, 0), width + max(step + width - span, 0)))
        return Resampled(self.call, tuple(axes))

    def max_pool(
        self, _: Slot, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, *__: Any, **___: Any
    ) -> Layer:
        axes = []
        spans = self._spans(self._each(kernel_size), dilation)
        for span, step, width in zip(spans, self._each(stride or kernel_size), self._each(padding), strict=True):
            # With padding, the window is kept as long as the kernel, since some pools refuse a shorter one.
            axes.append(Resampling(step, 1, span - 1 if width else 0, span - 1))
        return Resampled(self.call, tuple(axes))

    def average_pool(
        self, _: Slot, kernel_size: Any, stride: Any = None, padding: Any = 0, *__: Any, **___: Any
    ) -> Layer:
        return self.max_pool(Slot(0), kernel_size, stride, padding)

    def interpolation(
        self,
        _: Slot,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
    ) -> Layer:
        """Only upsampling by whole factors is the same wherever a window lies."""
        factors = tuple(after / before for before, after in zip(self.input_extent, self.extent, strict=True))
        is_as_asked = scale_factor is None or self._each(scale_factor, float) == factors
        if align_corners or antialias or not is_as_asked or not all(factor.is_integer() for factor in factors):
            return Whole(self.call)
        call = Call(functional.interpolate, (Slot(0),), {"scale_factor": factors, "mode": mode})
        if mode in ("nearest", "nearest-exact"):
            return Repeated(call, tuple(Resampling(1, up, 0, 0) for up in map(int, factors)))
        if mode in _LINEAR_MODES:
            return Resampled(call, tuple(Resampling(1, up, up // 2, (up + 1) // 2) for up in map(int, factors)))
        return Whole(self.call)

    def linear_upsampling(self, _: Slot, size: Any, align_corners: bool, scale_factors: Any = None) -> Layer:
        return self.interpolation(Slot(0), size, scale_factors, _LINEAR_MODES[self.ndim - 1], align_corners)

    def _is_channel_axis(self, dim: Any) -> bool:
        """Whether `dim` lies between the batch and the spatial axes."""
        axes = max(self.inputs[0].ndim, self.output.ndim)
        return type(dim) is int and 0 < dim % axes < axes - self.ndim

    def _each(self, value: Any, kind: type = int) -> Shape:
        """A parameter with an entry for each axis."""
        values = list(value) if isinstance(value, list | tuple | torch.Size) else [value]
        return tuple(map(kind, values * self.ndim if len(values) == 1 else values))

    def _spans(self, kernel: Sequence[int], dilation: Any) -> Shape:
        """How many inputs a kernel reaches over."""
        return tuple((size - 1) * step + 1 for size, step in zip(kernel, self._each(dilation), strict=True))
