"""The base of the detectors that run a user's own code."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cascade_dask.detectors.base import Detector, file_digest
from cascade_dask.detectors.fingerprint import Survey, survey
from cascade_dask.detectors.imports import Imports
from cascade_dask.detectors.target import Target, code_name


class OwnCode(Detector):
    """A detector with the fields `target` and `args`. It is known by all that those reach."""

    runs_in_eval_mode: ClassVar[bool] = False

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if "target" in settings:
            settings["target"] = code_name(settings["target"])
        return settings

    def files(self) -> list[str]:
        return [*super().files(), *self._survey().files()]

    def fingerprint(self) -> str:
        return self._survey().digest() + "".join(map(file_digest, super().files()))

    def _survey(self) -> Survey:
        args: Mapping[str, Any] | None = vars(self)["args"]
        return survey(vars(self)["target"], args, self.runs_in_eval_mode)

    def __getstate__(self) -> tuple[Imports, dict[str, Any]]:
        """The imports come first, since a function is imported as soon as it is unpickled."""
        fields = dict(vars(self))
        if isinstance(fields["target"], Target):
            fields["target"] = fields["target"].current()
        return Imports.of(self._survey()), fields

    def __setstate__(self, state: tuple[Imports, dict[str, Any]]) -> None:
        _, fields = state
        vars(self).update(fields)
