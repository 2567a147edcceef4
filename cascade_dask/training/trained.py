"""What a training returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cascade_dask.cascade import Cascade

FORMAT_VERSION = 1
"""That of training.json."""


@dataclass(frozen=True)
class Training:
    """A finished training.

    Attributes
    ----------
    recipe : Path
        The recipe that runs the trained models.
    cascade : Cascade
        That recipe, loaded.
    report : dict
        The content of training.json.
    """

    recipe: Path
    cascade: Cascade
    report: dict[str, Any]
