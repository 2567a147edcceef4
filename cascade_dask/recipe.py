"""Cascades as TOML files. Paths and modules in one are found relative to it."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import tomli_w

from cascade_dask import validation
from cascade_dask.cascade import CASCADE_KEYS, Cascade, Stage
from cascade_dask.detectors import KINDS, Detector
from cascade_dask.detectors.target import Target
from cascade_dask.errors import InputError, in_stage, wrap_errors
from cascade_dask.storage.atomic import atomic_output
from cascade_dask.storage.guard import OutputKind, check_output


def _is_recipe(path: Path) -> bool:
    try:
        stages = validation.toml("recipe", path)[1].get("stage")
    except InputError:
        return False
    return any(isinstance(stage, dict) and "detector" in stage for stage in validation.listed(stages))


def _is_as_saved(path: Path) -> bool:
    """Whether a file is a recipe as `save_cascade` lays it out, and so holds no comment of a user's."""
    return _is_recipe(path) and path.read_text("utf-8") == tomli_w.dumps(validation.toml("recipe", path)[1])


RECIPE = OutputKind("a recipe", _is_recipe)


def load_cascade(path: str | os.PathLike[str]) -> Cascade:
    """Read a recipe. No code that it names runs until a stage does.

    Parameters
    ----------
    path
        A TOML file. The files and modules that it names are found relative to it.
    """
    if Path(path).suffix.lower() in (".tif", ".tiff", ".svs", ".zarr", ".n5", ".ims", ".h5", ".npy", ".png", ".jpg"):
        raise InputError(f"the recipe is {os.fspath(path)!r}, which looks like an image. The recipe comes first.")
    file, content = validation.toml("recipe", path)
    try:
        with wrap_errors("a file that it names cannot be read"):
            return _cascade(content, file.resolve().parent)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def as_cascade(cascade: Any) -> Cascade:
    """A cascade, from itself or from its recipe."""
    if not isinstance(cascade, Cascade | str | os.PathLike):
        raise InputError(f"the cascade is a {type(cascade).__name__}, but must be a Cascade or a recipe's path")
    return cascade if isinstance(cascade, Cascade) else load_cascade(cascade)


def cascade_files(cascade: Cascade) -> list[str]:
    """The files and folders that a cascade's detectors read."""
    return [file for stage in cascade.stages for file in stage.detector.files()]


def save_cascade(cascade: Cascade, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a recipe. Every detector must be one that a recipe can name.

    Parameters
    ----------
    cascade
        The cascade to save.
    path
        The TOML file. A recipe that this function wrote is replaced, and any file that is no recipe is refused.
    overwrite
        Also replace a recipe that was written by hand.
    """
    overwrite = overwrite or _is_as_saved(validation.path("the output", path))
    file = check_output(path, RECIPE, cascade_files(cascade), overwrite)
    folder = file.parent
    content = cascade.settings()
    for index, (stage, settings) in enumerate(zip(cascade.stages, content["stage"], strict=True)):
        target, source = (getattr(stage.detector, key, None) for key in ("target", "path"))
        if not isinstance(target, Target | None) or not isinstance(source, str | os.PathLike | None):
            raise InputError(f"stage {index}: the detector is an object in memory, which a recipe cannot name")
        if target is not None and target.file is not None and target.file != folder / f"{target.module}.py":
            settings["detector"]["target"] = f"{_relative(target.file, folder)}:{target.name}"
        if source is not None and os.path.exists(source):
            settings["detector"]["path"] = _relative(Path(source), folder)
    with wrap_errors(f"{file} cannot be written"), atomic_output(file) as temporary:
        temporary.write_text(tomli_w.dumps(content), encoding="utf-8")


def _relative(file: Path, folder: Path) -> str:
    return Path(os.path.relpath(file, folder)).as_posix()


def _cascade(content: dict[str, Any], folder: Path) -> Cascade:
    options = validation.known(content, ["stage", *CASCADE_KEYS], "at the top")
    tables = validation.listed(options.pop("stage", []))
    if not tables:
        raise InputError("it has no [[stage]]")
    stages = []
    for index, table in enumerate(tables):
        with in_stage(index):
            stages.append(_stage(table, folder))
    return Cascade(stages, **options)


def _stage(table: Any, folder: Path) -> Stage:
    validation.table("a stage", table)
    if misplaced := [key for key in table if key in CASCADE_KEYS]:
        raise InputError(f"{misplaced[0]} belongs to the whole cascade; move it above the first [[stage]]")
    options = validation.known(table, _fields(Stage), "in a stage")
    if "detector" not in options:
        raise InputError('it has no detector; add one, such as detector = { kind = "intensity" }')
    return Stage(**{**options, "detector": _detector(options["detector"], folder)})


def _detector(table: Any, folder: Path) -> Detector:
    table = {"kind": table} if isinstance(table, str) else table
    validation.table("detector", table)
    kinds = [value for key, value in table.items() if key.lower() == "kind"]
    if not kinds:
        raise InputError(f"the detector has no kind. The choices are {', '.join(KINDS)}.")
    made: Any = KINDS[validation.choice("the detector's kind", kinds[0], KINDS)]
    if misplaced := [key for key in table if key in _fields(Stage) and key not in _fields(made)]:
        raise InputError(f"{misplaced[0]} belongs to the stage; move it out of the detector")
    options = validation.known(table, ["kind", *_fields(made)], f"for the {made.kind} detector")
    del options["kind"]
    for field in dataclasses.fields(made):
        if field.init and field.name not in options and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"the {made.kind} detector needs the key {field.name!r}")
    for key in {"path", "target"} & options.keys():
        if not isinstance(options[key], str):
            raise InputError(f"{key} is {options[key]!r}, but must be text in quotes")
    if "path" in options and "://" not in options["path"]:
        options["path"] = str(validation.path("path", options["path"], folder))
    if "target" in options:
        options["target"] = Target.find(options["target"], folder)
    detector: Detector = made(**options)
    return detector


def _fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]
