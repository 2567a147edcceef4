"""Which shapes a user's network takes and returns."""

import dataclasses

import numpy as np
import torch

from cascade_dask.detectors.base import InputSpec, Patch, View
from cascade_dask.detectors.torch.loading import FixedShape
from cascade_dask.detectors.torch.network import Network
from cascade_dask.errors import InputError, cause
from cascade_dask.geometry import Box, Shape

_SIDES = {1: (256, 1024, 4096), 2: (64, 128, 256, 512), 3: (32, 64, 128)}
"""The sides of the inputs that are tried, by the number of axes."""
_TILE_GROWTH = {1: 4096, 2: 256, 3: 64}
"""Added to the tile of a network that trims, so that less of each call is lost. A multiple of any usual stride."""
_LONGEST_STRIDE = 32


def declared_input(module: torch.nn.Module, fixed: FixedShape, ndim: int | None, view: View) -> InputSpec:
    """The number of axes, from an exported program's input or a module's layers, and any fixed tile."""
    sizes = fixed[2:]  # After the batch and the channels.
    if fixed:
        ndim = len(sizes)
    elif ndim is None:
        suffixes = [type(layer).__name__[-2:] for layer in module.modules()]
        ndim = max((int(suffix[0]) for suffix in suffixes if suffix in ("1d", "2d", "3d")), default=len(view.axes))
    if not 1 <= ndim <= len(view.axes):
        raise InputError(f"the network takes {ndim} spatial axes, but the image has {', '.join(view.axes)}")
    tile = tuple(n for n in sizes if n is not None)
    if 0 < len(tile) < ndim:
        raise InputError(f"the program's input shape is {fixed}; its spatial sizes must be all fixed or all free")
    return InputSpec(ndim, tile=tile or None)


def measured_input(network: Network, view: View) -> InputSpec:
    """The network's input, with the `trim` of unpadded convolutions, and a `tile` if it takes only some sizes."""
    declared = network.input_spec
    trials = _Trials(network, view)
    if declared.tile is None:
        found = _any_size(trials, declared)
        if found is None:
            found = _one_size(trials, declared)
    else:
        trim = trials.trim(declared.tile)
        found = None if trim is None else dataclasses.replace(declared, trim=trim)
    if found is None:
        shape = declared.tile or (_SIDES[declared.ndim][0],) * declared.ndim
        raise InputError(
            f"the network fails on an input of {view.channels} channel(s) and shape {shape}: "
            f"{cause(trials.failures[0])}"
        )
    return found


class _Trials:
    """Calls of a network on blank inputs."""

    def __init__(self, network: Network, view: View) -> None:
        self.network = network
        self.view = view
        self.failures: list[Exception] = []

    def trim(self, shape: Shape) -> Shape | None:
        """What the network cuts from each side of an input of `shape`, or None if it fails on that."""
        patch = Patch(np.zeros((self.view.channels, *shape), self.view.dtype), Box.of(shape), shape)
        try:
            scores = next(self.network.scores([patch], None))
            assert scores is not None
            lost = np.subtract(shape, scores.shape)
            if (lost < 0).any() or (lost % 2).any():
                raise ValueError(f"it returns shape {scores.shape}, not the same less an equal border on each side")
        except InputError:
            raise
        except Exception as error:
            self.failures.append(error)
            return None
        return tuple((lost // 2).tolist())


def _any_size(trials: _Trials, declared: InputSpec) -> InputSpec | None:
    """The input of a network that trims nothing, or the same from inputs of every size."""
    for side in _SIDES[declared.ndim]:
        trim = trials.trim((side,) * declared.ndim)
        if trim is None:
            continue
        if not any(trim) or all(trials.trim((side + more,) * declared.ndim) == trim for more in (1, 2)):
            return dataclasses.replace(declared, trim=trim)
    return None


def _one_size(trials: _Trials, declared: InputSpec) -> InputSpec | None:
    """The input of an unpadded U-Net, which takes sizes such as 572. At the right ones its pooling drops nothing."""
    for side in _SIDES[declared.ndim]:
        fitting = []
        for size in range(side, side + _LONGEST_STRIDE, 2):
            if (trim := trials.trim((size,) * declared.ndim)) is not None:
                fitting.append((trim, size))
        if fitting:
            trim, size = min(fitting)
            if any(trim):
                size += _TILE_GROWTH[declared.ndim]
            return dataclasses.replace(declared, trim=trim, tile=(size,) * declared.ndim)
    return None
