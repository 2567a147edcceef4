"""A user's own function as a detector."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.base import Filter, InputSpec, Scorer, View
from cascade_dask.detectors.own_code import OwnCode
from cascade_dask.detectors.target import Target, as_target
from cascade_dask.errors import InputError
from cascade_dask.image import Array


@dataclass(frozen=True, eq=False)
class Function(OwnCode):
    """Calls `target(block, **args)` on each block, and takes back scores of the same spatial shape.

    The block holds values as stored, halo included, channels first if there are several. `target` is a function
    or "module:name". `ndim=2` calls it plane by plane. `gpu=True` sends its tasks to GPU workers.

    With `instances=True` it returns a label image, as Cellpose does, and objects that touch are kept apart.
    """

    kind = "function"
    reach_varies = True
    has_unscaled_scores = True
    target: Callable[..., Any] | Target | str
    args: Mapping[str, Any] | None = None
    ndim: int | None = None
    gpu: bool = False
    instances: bool | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", as_target(self.target))
        if not isinstance(self.target, Target) and not callable(self.target):
            raise InputError(f'target is {self.target!r}, but must be a function or "module:name"')
        validation.table("args", self.args)
        validation.flag("gpu", self.gpu)
        if validation.flag("instances", self.instances or False) and self.finds_boxes:
            raise InputError("instances is for a function that returns labels, and this one returns boxes")
        if self.ndim is not None:
            validation.whole("ndim", self.ndim, 1, 3)

    @property
    def uses_gpu(self) -> bool:
        return self.gpu

    @property
    def uses_torch(self) -> bool:
        return False  # A function on a GPU chooses its own library and device.

    @property
    def may_return_labels(self) -> bool:
        return self.instances is None

    @property
    def suits_any_level(self) -> bool:
        return True

    def load(self, view: View, device: str) -> Scorer:
        function = self.caller()

        def call(voxels: Array) -> Array:
            scores = function(voxels)
            if type(scores) is np.ndarray:
                return scores
            if not hasattr(scores, "__array__"):
                raise InputError(f"the detector returned {type(scores).__name__}, but must return an array")
            return np.asarray(scores)

        return Filter(self.input_spec(view), (lambda voxels: parted(call(voxels))) if self.instances else call)

    def caller(self) -> Callable[[Array], Any]:
        """`target`, as a function of a patch's voxels."""
        target = self.target_to_load()
        function: Any = target.load() if isinstance(target, Target) else target
        args = dict(self.args or {})
        # A copy, because neighbouring blocks share their memory and a function may work in place.
        return lambda voxels: function((voxels[0] if len(voxels) == 1 else voxels).copy(), **args)

    def input_spec(self, view: View) -> InputSpec:
        return InputSpec(min(self.ndim or 3, len(view.axes)))


def parted(labels: Array) -> Array:
    """The foreground of a label image, less each voxel that touches another label earlier in raster order.

    That leaves a gap of one voxel between neighbours, however a block happens to number them.
    """
    if labels.dtype.kind == "f" and (labels != np.floor(labels)).any():
        raise InputError("instances is set, but the function returned fractions. It must return whole-number labels.")
    inside = labels > 0
    kept = inside.copy()
    for step in itertools.islice(itertools.product((-1, 0, 1), repeat=labels.ndim), 3**labels.ndim // 2):
        here, there = (tuple(slice(max(-n * s, 0), -max(n * s, 0) or None) for n in step) for s in (1, -1))
        kept[here] &= (labels[here] == labels[there]) | ~inside[there]
    return kept
