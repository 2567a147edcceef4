"""The base of the detectors that run a user's own code."""

from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

from cascade_dask.detectors.base import Detector, View, file_digest
from cascade_dask.detectors.fingerprint import Survey, survey
from cascade_dask.detectors.imports import Imports
from cascade_dask.detectors.target import Target, code_name


class OwnCode(Detector):
    """A detector with the fields `target` and `args`. It is known by all that those reach."""

    states_halo = False
    runs_in_eval_mode: ClassVar[bool] = False
    _was_sent = False

    def view_key(self, view: View) -> Hashable:
        return view.axes, view.channels, view.dtype

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if "target" in settings:
            settings["target"] = code_name(settings["target"])
        return settings

    def files(self) -> list[str]:
        return [*super().files(), *self._survey().files()]

    def fingerprint(self) -> str:
        return self._survey().digest() + "".join(map(file_digest, super().files()))

    def target_to_load(self) -> Any:
        """The target, in a process that is ready to import it. `plan` loads a detector that was never sent."""
        target = vars(self)["target"]
        if isinstance(target, Target) and not self._was_sent:
            Imports.of(self._survey()).prepare()
        return target

    def _survey(self) -> Survey:
        args: Mapping[str, Any] | None = vars(self)["args"]
        return survey(vars(self)["target"], args, self.runs_in_eval_mode)

    def __getstate__(self) -> tuple[Imports, dict[str, Any]]:
        """The imports come first, since a function is imported as soon as it is unpickled."""
        return Imports.of(self._survey()), vars(self)

    def __setstate__(self, state: tuple[Imports, dict[str, Any]]) -> None:
        _, fields = state
        vars(self).update(fields, _was_sent=True)
