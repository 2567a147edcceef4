"""A user's own function as a detector."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.base import Filter, InputSpec, Scorer, View
from cascade_dask.detectors.target import Target, as_target
from cascade_dask.detectors.user_code import UserCode
from cascade_dask.errors import InputError
from cascade_dask.image import Array

_WITH_NEIGHBOUR = {-1: slice(1, None), 0: slice(None), 1: slice(None, -1)}
"""For a step along an axis, the voxels from which that step stays inside the array."""


@dataclass(frozen=True, eq=False)
class Function(UserCode):
    """A function that maps a block to scores of the same spatial shape.

    Parameters
    ----------
    target : callable or str
        The function, or "module:name". It is called as ``target(block, **args)``. The block holds values as stored,
        halo included, with channels first if there are several.
    args : mapping, optional
        Its keyword arguments.
    ndim : int, optional
        The number of spatial axes that it takes: 2 calls it plane by plane. By default, all of the image's.
    gpu : bool, default False
        Whether its tasks go to GPU workers.
    instances : bool, optional
        True if it returns a label image, as Cellpose does: objects that touch are then kept apart. False if it
        returns scores or classes that could be mistaken for labels.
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
        if self.instances:
            validation.flag("instances", self.instances)
            if self.finds_boxes:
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
    def object_kind(self) -> str | type:
        return "instances" if self.instances else super().object_kind

    @property
    def suits_any_level(self) -> bool:
        return True

    def load(self, view: View, device: str) -> Scorer:
        function = self.caller()

        def scores(voxels: Array) -> Array:
            returned = function(voxels)
            if type(returned) is np.ndarray:
                return returned
            if not hasattr(returned, "__array__"):
                raise InputError(f"the detector returned {type(returned).__name__}, but must return an array")
            return np.asarray(returned)

        if self.instances:
            return Filter(self.input_spec(view), lambda voxels: separate_instances(scores(voxels)))
        return Filter(self.input_spec(view), scores)

    def caller(self) -> Callable[[Array], Any]:
        """`target`, as a function of a patch's voxels."""
        function, modules = self.load_target()
        args = dict(self.args or {})

        def call(voxels: Array) -> Any:
            block = voxels[0] if len(voxels) == 1 else voxels
            # A copy, because neighbouring blocks share their memory and a function may work in place.
            return function(block.copy(), **args)

        def call_within_modules(voxels: Array) -> Any:
            with modules:
                return call(voxels)

        return call_within_modules if isinstance(self.target, Target) else call

    def input_spec(self, view: View) -> InputSpec:
        """The function's input, with the halo and the stride left to be measured."""
        return InputSpec(min(self.ndim or 3, len(view.axes)))


def separate_instances(labels: Array) -> Array:
    """The foreground of a label image, less each voxel that touches another label earlier in raster order.

    That leaves a gap of one voxel between neighbours, however a block happens to number them.
    """
    if labels.dtype.kind == "f" and (labels != np.floor(labels)).any():
        raise InputError("instances is set, but the function returned fractions. It must return whole-number labels.")
    inside = labels > 0
    kept = inside.copy()
    steps = list(itertools.product((-1, 0, 1), repeat=labels.ndim))
    for step in steps[: len(steps) // 2]:  # Those that lead to an earlier voxel.
        here = tuple(_WITH_NEIGHBOUR[n] for n in step)
        there = tuple(_WITH_NEIGHBOUR[-n] for n in step)
        kept[here] &= (labels[here] == labels[there]) | ~inside[there]
    return kept
