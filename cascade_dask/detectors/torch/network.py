"""Runs a torch network on batches of patches, on a CPU or a GPU."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from cascade_dask.detectors.base import InputSpec, Patch, Scorer, View
from cascade_dask.detectors.cost import CallCost
from cascade_dask.detectors.torch.graph import analysis
from cascade_dask.detectors.torch.graph.cropped import CroppedModule
from cascade_dask.detectors.torch.graph.layers import fastest_layout, laid_out, last_axes
from cascade_dask.detectors.torch.graph.record import Recording
from cascade_dask.detectors.torch.memory import largest_input
from cascade_dask.detectors.torch.normalize import shift_and_scale
from cascade_dask.detectors.torch.process_state import FULL_FLOAT32
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array

# A CPU is fastest while activations stay in its cache; a GPU needs enough work to fill it.
_BATCH_VOXELS = {"cpu": 2**17, "cuda": 2**23}
_RANGE_SLACK = 1e-3
"""How far rounding may take a score outside 0 to 1."""
_COSTED_SIDE = 64
_ANALYSED_SIDE = 128
"""The input on which the layers show their reach. A longer reach is measured, as its far end seldom matters."""


class _Batch(NamedTuple):
    """Work that may still be running on the device. The tensors are on the host once `ready` has passed."""

    inputs: list[Patch]
    scores: torch.Tensor
    ranges: torch.Tensor
    ready: torch.cuda.Event | None
    half: torch.dtype | None


class Network(Scorer):
    """A scorer that runs `module`, which is in eval mode and which nobody else holds.

    `batch` is the only batch size that it takes, if there is just one. It is called within the context `modules`.
    The other options are those of `Torch`.
    """

    takes_keep = True

    def __init__(
        self,
        module: torch.nn.Module,
        input_spec: InputSpec,
        view: View,
        device: str,
        *,
        normalize: Mapping[str, Any] | str | None = None,
        activation: str | None = None,
        label: int | None = None,
        precision: str = "auto",
        batch: int | None = None,
        modules: AbstractContextManager[None] | None = None,
    ) -> None:
        self.input_spec = input_spec
        self.activation = activation
        self.label = label
        self.batch = batch
        self.channels = view.channels
        self.modules = nullcontext() if modules is None else modules
        self.device = torch.device(device)
        self.on_gpu = self.device.type == "cuda"
        self.batch_voxels = _BATCH_VOXELS[self.device.type]
        self.layout = fastest_layout(input_spec.ndim)
        self.module = module.to(self.device, torch.float32)
        self._lay_out(self.layout)
        self.scaling: tuple[torch.Tensor, torch.Tensor] | None = None
        if normalize is not None:
            shift, scale = shift_and_scale(normalize, view.channels, view.dtype)
            self.scaling = self._per_channel(shift), self._per_channel(scale)
        self.half = reduced_precision(precision, normalize is not None, view.dtype)
        if not self.on_gpu and not (self.half is torch.bfloat16 and _cpu_has_bfloat16()):
            self.half = None
        # Not a method of this scorer: that would be a cycle, which keeps the weights until the next garbage collection.
        self._call_module = functools.partial(_main_output, self.module)
        self._cropped = CroppedModule(self._call_module, batch)

    @property
    def precision(self) -> str:
        return str(self.half or torch.float32).removeprefix("torch.")

    def _per_channel(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values).to(self.device).view(-1, *[1] * self.input_spec.ndim)

    def largest_input(self, call: Callable[[], object], voxels: int) -> int:
        return largest_input(call, voxels)

    def known_input(self) -> InputSpec | None:
        if self.input_spec.tile or any(self.input_spec.trim or ()):
            return None
        recording = self._recording((_ANALYSED_SIDE,) * self.input_spec.ndim)
        reach = None if recording is None else analysis.reach(recording)
        if recording is None or reach is None:
            return None
        # A module whose calls change with its input's size could give other scores in other blocks.
        other = self._recording(tuple(_ANALYSED_SIDE + step for step in reach.stride))
        if other is None or not other.is_like(recording):
            return None
        return dataclasses.replace(self.input_spec, halo=reach.halo, align=reach.stride)

    def call_cost(self, halo: Shape, align: Shape) -> CallCost | None:
        lo = tuple(math.ceil(length / step) * step for length, step in zip(halo, align, strict=True))
        sides = tuple(math.lcm(_COSTED_SIDE, 2 * step) for step in align)
        core = Box.between(lo, np.add(lo, sides))
        recording = None if any(self.input_spec.trim or ()) else self._recording(core.grow(lo).hi)
        return None if recording is None else analysis.call_cost(recording, core)

    @torch.inference_mode()
    def _recording(self, shape: Shape) -> Recording | None:
        """The layers for an input of `shape`, if they can stand for the module."""
        if self.batch:
            return None  # It would be recorded on real tensors, which takes as long as running it.
        blank = torch.zeros((), device=self.device).expand(1, self.channels, *shape)
        with self.modules, FULL_FLOAT32 if self.on_gpu else nullcontext():
            return self._cropped.recording(blank, shape)

    def scores(self, patches: Iterable[Patch], threshold: float | None) -> Iterator[Array | None]:
        # One batch is launched ahead, so the device works while the host labels the last and reads the next.
        half = None if threshold is None else self.half
        previous: list[_Batch] = []
        for inputs in self._batches(patches):
            launched = self._launch(inputs, half)
            yield from self._collect(previous, threshold)
            previous = launched
            if not self.on_gpu:
                yield from self._collect(previous, threshold)
                previous = []
        yield from self._collect(previous, threshold)

    def _batches(self, patches: Iterable[Patch]) -> Iterator[list[Patch]]:
        """The patches, in batches that have one shape and one `keep`."""
        for (shape, _), alike in itertools.groupby(patches, lambda patch: (patch.voxels.shape, patch.keep)):
            size = math.prod(shape[1:])
            while inputs := list(itertools.islice(alike, self.batch or max(self.batch_voxels // size, 1))):
                yield inputs

    def _launch(self, inputs: list[Patch], half: torch.dtype | None) -> list[_Batch]:
        """Start the network on `inputs`, in several batches if they do not fit in memory as one."""
        try:
            return [self._forward(inputs, half)]
        except torch.OutOfMemoryError:
            if len(inputs) == 1 or self.batch:
                raise MemoryError(
                    f"one block of shape {inputs[0].voxels.shape[1:]}, with its halo, does not fit on {self.device}. "
                    "Use a smaller block."
                ) from None
        except RuntimeError as error:
            # A network that calls .view() on its activations cannot take channels-last ones.
            if self.layout == torch.contiguous_format or "view size is not compatible" not in str(error):
                raise
            self._lay_out(torch.contiguous_format)
            return self._launch(inputs, half)
        # Outside the handler, whose traceback holds on to the failed batch's tensors.
        count = len(inputs) // 2
        self.batch_voxels = min(self.batch_voxels, count * math.prod(inputs[0].voxels.shape[1:]))
        torch.cuda.empty_cache()
        return [batch for smaller in self._batches(inputs) for batch in self._launch(smaller, half)]

    @torch.inference_mode()
    def _forward(self, inputs: list[Patch], half: torch.dtype | None) -> _Batch:
        stored = torch.from_numpy(np.empty(0, inputs[0].voxels.dtype)).dtype
        host = torch.empty((self.batch or len(inputs), *inputs[0].voxels.shape), dtype=stored, pin_memory=self.on_gpu)
        filling = [inputs[-1]] * (len(host) - len(inputs))  # A fixed batch size must be met.
        np.stack([patch.voxels for patch in inputs + filling], out=host.numpy())
        values = host.to(self.device, non_blocking=True).to(torch.float32, memory_format=self.layout)
        if self.scaling is not None:
            shift, scale = self.scaling
            values = values.sub_(shift).div_(scale)
        flags = FULL_FLOAT32 if self.on_gpu else nullcontext()
        with self.modules, flags, torch.autocast(self.device.type, half, enabled=half is not None):
            output = self._output(values, inputs[0].keep, half)
        scores = self._wanted(output, len(host))[: len(inputs)].contiguous()
        flat = scores.flatten(1)
        ranges = torch.stack([flat.amin(1), flat.amax(1)], 1)
        # A copy that does not block lands in pinned memory.
        scores = scores.to("cpu", non_blocking=True)
        ranges = ranges.to("cpu", non_blocking=True)
        ready = torch.cuda.current_stream(self.device).record_event() if self.on_gpu else None
        return _Batch(inputs, scores, ranges, ready, half)

    def _output(self, values: torch.Tensor, keep: Box | None, half: torch.dtype | None) -> torch.Tensor:
        """The network's output, or the box `keep` of it."""
        if keep is None:
            return self._call_module(values)
        trim = self.input_spec.trim or (0,) * len(keep.lo)
        extent = tuple(length - 2 * cut for length, cut in zip(values.shape[2:], trim, strict=True))
        output = self._cropped.run(values, extent, keep, half)
        if output is not None:
            return output
        output = self._call_module(values)
        if output.shape[-len(extent) :] != extent:
            raise InputError(f"the network returned shape {tuple(output.shape)}, but must end in {extent}")
        return output[last_axes(keep.slices)]

    def _wanted(self, output: torch.Tensor, count: int) -> torch.Tensor:
        """The float32 scores of the wanted class, with shape (batch, *axes)."""
        if output.ndim - self.input_spec.ndim not in (1, 2) or len(output) != count:
            raise InputError(
                f"the network returned shape {tuple(output.shape)}, but must return "
                f"(batch, classes) and {self.input_spec.ndim} spatial axes"
            )
        scores: torch.Tensor = output if output.ndim == self.input_spec.ndim + 2 else output.unsqueeze(1)
        classes = scores.shape[1]
        channel = 0 if self.label is None else self.label
        if (self.label is None and classes > 1) or channel >= classes:
            raise InputError(
                f"the network returns {classes} channel(s), and label is {self.label}. "
                f"Set label to the wanted one, from 0 to {classes - 1}."
            )
        if self.activation == "softmax":
            if classes == 1:
                raise InputError('softmax over one channel is always 1. Use activation = "sigmoid".')
            scores = scores.float().softmax(1)
        scores = scores[:, channel].float()
        return scores.sigmoid() if self.activation == "sigmoid" else scores

    def _collect(self, batches: list[_Batch], threshold: float | None) -> Iterator[Array | None]:
        """Wait for each batch, and give its patches' scores."""
        for batch in batches:
            if batch.ready is not None:
                batch.ready.synchronize()
            if batch.half is not None and not batch.ranges.isfinite().all():
                self.half = None  # This network overflows in half precision.
                yield from self._collect(self._launch(batch.inputs, None), threshold)
                continue
            for scores, (low, high) in zip(batch.scores.numpy(), batch.ranges.tolist(), strict=True):
                if threshold is None:
                    yield scores
                elif self.activation is None and (low < -_RANGE_SLACK or high > 1 + _RANGE_SLACK):
                    raise InputError(
                        f"the network's scores run from {low:.3g} to {high:.3g}, outside 0 to 1. Set activation "
                        'to "sigmoid" or "softmax" if they are logits, or to "none" to threshold them as they are.'
                    )
                else:
                    yield None if high <= threshold else scores

    def _lay_out(self, layout: torch.memory_format) -> None:
        """Put the weights of the convolutions in a memory layout, which the inputs will then have too."""
        self.layout = layout
        for weight in self.module.parameters():
            if weight.ndim == self.input_spec.ndim + 2:
                weight.data = laid_out(weight.data, layout)


def _main_output(module: torch.nn.Module, values: torch.Tensor) -> torch.Tensor:
    output = module(values)
    if isinstance(output, Mapping) and "out" in output:  # As torchvision's segmentation models return.
        output = output["out"]
    if not isinstance(output, torch.Tensor):
        raise InputError(f"the network returned a {type(output).__name__}, but must return one tensor")
    return output


def _cpu_has_bfloat16() -> bool:
    """Other processors would imitate it, which is slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def reduced_precision(precision: str, normalised: bool, dtype: np.dtype[Any]) -> torch.dtype | None:
    """The type that a GPU computes in, or None for float32."""
    if precision == "auto":
        # Half precision would round raw 16-bit intensities before the network has scaled them.
        return torch.float16 if normalised or dtype.itemsize == 1 else None
    return {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(precision)
