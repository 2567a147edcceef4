"""Round objects of a known size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cascade_dask import units, validation
from cascade_dask.detectors.base import Detector, Scorer, View, one_channel
from cascade_dask.detectors.trimmed import TrimmedScorer
from cascade_dask.errors import InputError

_SURROUND = 1.6
"""The ratio of sigmas at which a difference of Gaussians is closest to a Laplacian (Marr and Hildreth, 1980)."""
_TRUNCATE = 3.0
"""The radius of a Gaussian, in sigmas."""
_MAX_DIAMETER = 256


@dataclass(frozen=True)
class Blob(Detector):
    """A difference of Gaussians, in the image's intensity units, that peaks on balls of `diameter`.

    Parameters
    ----------
    diameter : float, str or sequence of them
        The objects' size, in voxels of the stage's level or as a length such as "12 um". One, or one for each axis.
    dark : bool, default False
        Whether the objects are darker than their surroundings.
    ndim : int, optional
        The number of axes to filter: 2 filters each plane alone. By default, all of the image's spatial axes.
    """

    kind = "blob"
    voxel_ns = 6.0
    diameter: float | str | Sequence[float | str]
    dark: bool = False
    ndim: int | None = None

    def __post_init__(self) -> None:
        for size in validation.listed(self.diameter):
            value = units.length_um("diameter", size) if isinstance(size, str) else size
            if validation.number("diameter", value, 0) == 0:
                raise InputError("diameter is 0, but must be above 0")
        validation.flag("dark", self.dark)
        if self.ndim is not None:
            validation.whole("ndim", self.ndim, 1, 3)

    @property
    def is_cheap(self) -> bool:
        return True

    def load(self, view: View, device: str) -> Scorer:
        from cascade_dask.detectors.forest.gaussian import difference, radius

        one_channel(self.kind, view)
        axes = view.axes[-(self.ndim or 3) :]
        voxel = (view.voxel_size or (None,) * len(axes))[-len(axes) :]
        given = validation.per_axis("diameter", self.diameter, axes, None)
        sizes = [units.in_voxels("diameter", d, um) for d, um in zip(given, voxel, strict=True)]
        if not 1 <= max(sizes) <= _MAX_DIAMETER:
            raise InputError(
                f"diameter {self.diameter!r} is {max(sizes):.3g} voxels at this level, but must be from 1 to "
                f"{_MAX_DIAMETER}. Use a {'finer' if max(sizes) < 1 else 'coarser'} level."
            )
        # A Laplacian of Gaussian peaks on a ball whose radius is sigma times the root of the number of axes.
        narrow = [size / (2 * math.sqrt(len(axes))) for size in sizes]
        wide = [sigma * _SURROUND for sigma in narrow]
        first, second = (wide, narrow) if self.dark else (narrow, wide)
        halo = tuple(radius(sigma, _TRUNCATE) for sigma in wide)
        return TrimmedScorer(halo, lambda voxels, keep, _: difference(voxels, keep, first, second, _TRUNCATE))
