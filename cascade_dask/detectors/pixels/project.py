"""Reads the features and the forest of an ilastik project. The pickles that it also holds are never loaded."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from cascade_dask import validation
from cascade_dask.detectors.pixels.features import Features
from cascade_dask.detectors.pixels.trees import Trees, float32_limit
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image import Array

_WORKFLOW = "Pixel Classification"

# How vigra lays out a tree. `topology` has a header, then a record for each node with these fields.
_ROOT = 2
_TYPE, _PARAMETERS, _LEFT, _RIGHT, _COLUMN = range(5)
# The types of a node.
_SPLIT = 0
_LEAF = 0x40000000


class Project(NamedTuple):
    """The classifier of one class of a project, and the number of channels that it takes."""

    features: Features
    trees: Trees
    channels: int


def read_project(path: str | Path, label: int | str | None) -> Project:
    """The classifier in a project for the class `label`: its index from 0, or its name."""
    with wrap_errors(f"{path} cannot be read as an ilastik project"), h5py.File(path, "r", locking=False) as file:
        workflow = file["workflowName"].asstr()[()] if "workflowName" in file else None
        if workflow != _WORKFLOW:
            raise InputError(
                f"{path} is {f'an ilastik {workflow!r} project' if workflow else 'not an ilastik project'}, "
                f"but must be a {_WORKFLOW!r} one. Export its output from ilastik, and use that as the image."
            )
        saved = file.get("PixelClassification/ClassifierForests", {})
        forests = [saved[name] for name in saved if name.startswith("Forest")]
        if "pickled_classifier" in saved or (len(saved) and not forests):
            raise InputError(
                f"{path} holds a classifier that is pickled or not the default one. In ilastik, choose "
                '"Parallel Random Forest (VIGRA)" under Advanced, Classifier; then train and save.'
            )
        if not forests:
            raise InputError(
                f"{path} holds no trained classifier. In ilastik, draw labels, turn on Live Update, then save."
            )
        wanted = _label_index(path, label, list(file["PixelClassification/LabelNames"].asstr("utf-8")[()]))
        known = list(saved["known_labels"] if "known_labels" in saved else forests[0]["_ext_param/labels"])
        if wanted + 1 not in known:
            raise InputError(f"label {label!r} has no strokes in {path}, so it would score 0 everywhere")
        if any(forest["_options/predict_weighted_"][0] for forest in forests):
            raise InputError(f"the forest in {path} weights its trees, which ilastik's own training never does")
        trees = [
            _tree(forest[name]["topology"][()], forest[name]["parameters"][()], known.index(wanted + 1))
            for forest in forests
            for name in forest
            if name.startswith("Tree_")
        ]
        features = _features(path, file, int(forests[0]["_ext_param/column_count_"][0]))
        return Project(features, Trees.joined(trees), features.items[-1].channel + 1)


def _label_index(path: str | Path, label: int | str | None, names: list[str]) -> int:
    key = validation.folded(label) if isinstance(label, str) else label
    found = [index for index, name in enumerate(names) if key in (index, validation.folded(name))]
    if len(found) != 1:
        choices = ", ".join(f"{index} ({name!r})" for index, name in enumerate(names))
        problem = "is not set" if label is None else f"is {label!r}"
        raise InputError(f"label {problem}, but must pick the objects' class in {path}: {choices}")
    return found[0]


def _features(path: str | Path, file: Any, columns: int) -> Features:
    """The reading of the selection that has as many columns as the forest."""
    group = file["FeatureSelections"]
    names = group["FeatureIds"].asstr()[()]
    scales = group["Scales"][()]
    selected = group["SelectionMatrix"][()]
    lanes = file["Input Data/infos"]
    raw = lanes[max(lanes)]["Raw Data"]
    axes = [axis["key"] for axis in json.loads(raw["axistags"][()])["axes"]]
    extent = dict(zip(axes, raw["shape"][()].tolist(), strict=True)) if "shape" in raw else {}
    depth = extent.get("z", np.inf) if "z" in axes else 1
    is_3d = ~group["ComputeIn2d"][()].astype(bool) if "ComputeIn2d" in group else np.ones(len(scales), bool)
    is_3d &= depth > 1
    # ilastik filters in 2D where z is too thin for a scale. Old projects state neither that nor their shape.
    readings = [is_3d, np.zeros_like(is_3d)]
    if extent:
        readings.append(is_3d & (np.ceil(3.5 * scales) < depth))
    counts = [extent.get("c", 1)] if extent or "c" not in axes else range(1, columns + 1)
    candidates = (_selected(names, scales, selected, flags, channels) for channels in counts for flags in readings)
    fits = {features for features in candidates if features.columns == columns}
    if not fits or len({features.items[-1].channel for features in fits}) > 1:
        raise InputError(
            f"the forest in {path} takes {columns} features, which its feature selection does not explain. "
            "Open it in ilastik 1.4 or later, turn on Live Update, then save."
        )
    return max(fits, key=lambda features: sum(item.is_3d for item in features.items))


def _selected(names: Array, scales: Array, selected: Array, is_3d: Array, channels: int) -> Features:
    return Features.of([(names[row], scales[at], is_3d[at]) for row, at in np.argwhere(selected)], channels)


def _tree(topology: Array, parameters: Array, wanted: int) -> tuple[Array, Array, Array, Array]:
    """One of vigra's trees, walked a depth at a time."""
    depths = [np.array([_ROOT])]
    count = 1
    while len(splits := depths[-1][topology[depths[-1] + _TYPE] == _SPLIT]) and count <= len(topology):
        depths.append(topology[splits[:, None] + [_LEFT, _RIGHT]].ravel())
        count += len(depths[-1])
    nodes = np.concatenate(depths)
    split = topology[nodes + _TYPE] == _SPLIT
    if count > len(topology) or (topology[nodes[~split] + _TYPE] != _LEAF).any():
        raise ValueError("a tree holds a loop, or a node that is neither a threshold nor a leaf")
    # A node's parameters are its weight, then a split's threshold or a leaf's probabilities.
    at = topology[nodes + _PARAMETERS] + 1
    column = np.full(len(nodes), -1)
    column[split] = topology[nodes[split] + _COLUMN]
    value = np.zeros(len(nodes))
    value[~split] = parameters[at[~split] + wanted]
    children = 2 * np.cumsum(split)[:, None] + [-1, 0]
    return column, float32_limit(parameters[at]), children, value
