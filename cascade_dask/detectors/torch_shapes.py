"""Which shapes a user's network takes and returns."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cascade_dask.detectors.base import InputSpec, Patch, View
from cascade_dask.detectors.network import Network
from cascade_dask.detectors.torch_files import FixedShape
from cascade_dask.errors import InputError, cause
from cascade_dask.geometry import Box, Shape

_SIDES = {1: (256, 1024, 4096), 2: (64, 128, 256, 512), 3: (32, 64, 128)}
# A worker that holds a model is sized for 2 GiB. A layer has its input, its output and a U-Net's skips in memory.
_WORKER_BYTES = 2**31
_LIVE_TENSORS = 4
_MOST_VOXELS = 2**22


def outline(module: torch.nn.Module, fixed: FixedShape, ndim: int | None, view: View) -> InputSpec:
    """The number of axes, from an exported program's input or a module's layers, and any fixed tile."""
    layers = [type(layer).__name__[-2:] for layer in module.modules()]
    named = [int(suffix[0]) for suffix in layers if suffix in ("1d", "2d", "3d")]
    ndim = len(fixed) - 2 if fixed else ndim or max(named, default=len(view.axes))
    if not 1 <= ndim <= len(view.axes):
        raise InputError(f"the network takes {ndim} spatial axes, but the image has {', '.join(view.axes)}")
    tile = tuple(n for n in fixed[2:] if n is not None)
    if 0 < len(tile) < ndim:
        raise InputError(f"the program's input shape is {fixed}; its spatial sizes must be all fixed or all free")
    return InputSpec(ndim, tile=tile or None)


def measure(network: Network, view: View) -> dict[str, Any]:
    """The `trim` of a network with unpadded convolutions, and a `tile` if it takes only some sizes."""
    ndim, tile = network.input_spec.ndim, network.input_spec.tile
    failures: list[Exception] = []

    def trim(shape: Shape) -> Shape | None:
        try:
            return _trim(network, view, shape)
        except InputError:
            raise
        except Exception as error:
            failures.append(error)
            return None

    if tile and (found := trim(tile)):
        return {"trim": found}
    for side in () if tile else _SIDES[ndim]:
        found = trim((side,) * ndim)
        if found and (not any(found) or all(trim((side + more,) * ndim) == found for more in (1, 2))):
            return {"trim": found}
    # Unpadded U-Nets take sizes off the powers of two, such as 572. At the right ones their pooling drops nothing.
    for side in () if tile else _SIDES[ndim]:
        if fits := [(found, size) for size in range(side, side + 32, 2) if (found := trim((size,) * ndim))]:
            found, size = min(fits)
            return {"trim": found, "tile": (size + _SIDES[ndim][2 if ndim < 3 else 1] * any(found),) * ndim}
    shape = tile or (_SIDES[ndim][0],) * ndim
    raise InputError(
        f"the network fails on an input of {view.channels} channel(s) and shape {shape}: {cause(failures[0])}"
    )


def _trim(network: Network, view: View, shape: Shape) -> Shape:
    patch = Patch(np.zeros((view.channels, *shape), view.dtype), Box.of(shape), shape)
    scores = next(network.scores([patch], None))
    assert scores is not None
    lost = np.subtract(shape, scores.shape)
    if (lost < 0).any() or (lost % 2).any():
        raise ValueError(f"it returns shape {scores.shape}, not the same less an equal border on each side")
    return tuple((lost // 2).tolist())


def largest_input(call: Callable[[], object], voxels: int) -> int:
    """The most voxels that a network can take in a worker's memory, judged by a `call` of it on `voxels`."""
    with _LargestTensor() as largest:
        call()
    return min(_WORKER_BYTES * voxels // (_LIVE_TENSORS * largest.nbytes), _MOST_VOXELS)


class _LargestTensor(torch.overrides.TorchFunctionMode):
    """Notes the size of the largest tensor that torch returns in this thread."""

    nbytes = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result
