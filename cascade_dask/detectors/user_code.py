"""The base of the detectors that run a user's own code."""

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

from cascade_dask.detectors.base import Detector, View
from cascade_dask.detectors.fingerprint import Dependencies, dependencies_of
from cascade_dask.detectors.imports import Imports
from cascade_dask.detectors.target import Target, code_name


class LoadedTarget(NamedTuple):
    """A user's function, class or network, and the context in which it must be called."""

    value: Any
    modules: AbstractContextManager[None]


class UserCode(Detector):
    """A detector with the fields `target` and `args`. Its fingerprint covers all the code and data that they reach."""

    states_halo = False
    runs_in_eval_mode: ClassVar[bool] = False
    target: Any
    args: Mapping[str, Any] | None
    _sent_imports: Imports | None = None
    """What the driver saw, in a detector that was sent to a worker."""

    def view_key(self, view: View) -> Hashable:
        return view.axes, view.channels, view.dtype

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if "target" in settings:
            settings["target"] = code_name(self.target)
        return settings

    def files(self) -> list[str]:
        return [*super().files(), *self._dependencies().files()]

    def content_digest(self) -> str:
        return self._dependencies().digest() + super().content_digest()

    def load_target(self) -> LoadedTarget:
        """The target, imported if a recipe names it."""
        if not isinstance(self.target, Target):
            return LoadedTarget(self.target, nullcontext())
        imports = self._sent_imports
        if imports is None:
            imports = Imports.of(self._dependencies())
        imports.prepare()
        modules = imports.recipe_modules()
        return LoadedTarget(self.target.load(modules), modules)

    def _dependencies(self) -> Dependencies:
        return dependencies_of(self.target, self.args, self.runs_in_eval_mode)

    def __getstate__(self) -> tuple[Imports, dict[str, Any]]:
        # The imports come first, since a function is imported as soon as it is unpickled.
        return Imports.of(self._dependencies()), vars(self)

    def __setstate__(self, state: tuple[Imports, dict[str, Any]]) -> None:
        imports, fields = state
        vars(self).update(fields, _sent_imports=imports)
