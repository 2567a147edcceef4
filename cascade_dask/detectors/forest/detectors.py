"""Random forests on filter features: ours, and ilastik's. Importing this file loads no Numba."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from cascade_dask import units, validation
from cascade_dask.detectors.base import Detector, Scorer, View, existing_file
from cascade_dask.detectors.model_file import Trained, check_scale, check_shape
from cascade_dask.detectors.trimmed import TrimmedScorer
from cascade_dask.errors import wrap_errors


@dataclass(frozen=True)
class Forest(Trained):
    """A random forest from `cascade-dask train forest`. It scores from 0 to 1.

    Parameters
    ----------
    path : str or path
        The model's file.
    strict : bool, default True
        False applies the model at another scale, voxel type or channel than it was trained on.
    """

    kind = "forest"

    def load(self, view: View, device: str) -> Scorer:
        card, tensors = self.read(view)

        from cascade_dask.detectors.pixels.features import Features
        from cascade_dask.detectors.pixels.trees import Classifier, Trees

        with wrap_errors(f"{self.path} is damaged"):
            classifier = Classifier(Features.of(card.design["features"], card.channels), Trees(**tensors))
        return TrimmedScorer(classifier.features.halo[-len(card.halo) :], classifier.scores)


@dataclass(frozen=True)
class Ilastik(Detector):
    """The probability of one class, by a trained ilastik pixel classification project (.ilp).

    Parameters
    ----------
    path : str or path
        The project's file.
    label : int or str
        The objects' class: its index from 0, or its name.
    pixel_size : str, optional
        The pixel size that the project was trained on, such as "2 um". A project does not record its scale, so give
        this to have other levels refused.
    """

    kind = "ilastik"
    path: str | Path
    label: int | str | None = None
    pixel_size: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", str(existing_file("path", self.path)))
        if not isinstance(self.label, str | None):
            object.__setattr__(self, "label", validation.whole("label", self.label))
        if self.pixel_size is not None:
            validation.number("pixel_size", units.length_um("pixel_size", str(self.pixel_size)), 1e-9)

    def load(self, view: View, device: str) -> Scorer:
        from cascade_dask.detectors.pixels.project import read_project
        from cascade_dask.detectors.pixels.trees import Classifier

        project = read_project(self.path, self.label)
        ndim = 3 if any(item.is_3d for item in project.features.items) else 2
        check_shape(self.path, project.channels, ndim, view)
        if self.pixel_size is not None:
            if view.voxel_size is None:
                raise units.no_voxel_size("pixel_size", self.pixel_size)
            needed = (units.length_um("pixel_size", self.pixel_size),)
            check_scale(self.path, needed, view.voxel_size, "pixels of {} µm", "or leave out pixel_size")
        classifier = Classifier(project.features, project.trees)
        return TrimmedScorer(classifier.features.halo[-ndim:], classifier.scores)
