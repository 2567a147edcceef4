"""A detector as a table of a recipe, whose `path` and `target` are relative to the recipe's folder."""

import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cascade_dask import validation
from cascade_dask.detectors.base import Detector
from cascade_dask.detectors.kinds import ENTRY_POINT_GROUP, KINDS
from cascade_dask.detectors.target import Target
from cascade_dask.detectors.user_code import UserCode
from cascade_dask.errors import InputError


def detector_from_table(table: Any, folder: Path, stage_keys: Collection[str]) -> Detector:
    """The detector that a recipe in `folder` describes. `stage_keys` are those that belong beside the table."""
    if isinstance(table, str):
        table = {"kind": table}
    validation.table("detector", table)
    kinds = [value for key, value in table.items() if key.lower() == "kind"]
    if not kinds:
        raise InputError(f"the detector has no kind. The choices are {', '.join(KINDS)}.")
    made: Any = KINDS[validation.choice("the detector's kind", kinds[0], KINDS)]
    fields = {field.name: field for field in dataclasses.fields(made) if field.init}
    if misplaced := [key for key in table if key in stage_keys and key not in fields]:
        raise InputError(f"{misplaced[0]} belongs to the stage; move it out of the detector")
    options = validation.known(table, ["kind", *fields], f"for the {made.kind} detector")
    del options["kind"]
    for name, field in fields.items():
        is_required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if is_required and name not in options:
            raise InputError(f"the {made.kind} detector needs the key {name!r}")
    if "path" in options and "://" not in _text(options, "path"):
        options["path"] = str(validation.path("path", options["path"], folder))
    if "target" in options and issubclass(made, UserCode):
        options["target"] = Target.find(_text(options, "target"), folder)
    detector: Detector = made(**options)
    return detector


def detector_to_table(detector: Detector, folder: Path) -> dict[str, Any]:
    """The table that names `detector` in a recipe in `folder`. Raises InputError if no recipe can name it."""
    if KINDS.get(detector.kind) is not type(detector):
        raise InputError(
            f"a recipe cannot name the detector {type(detector).__name__}. Give the class a kind of its own, and "
            f"declare it as an entry point in the group {ENTRY_POINT_GROUP}."
        )
    table = detector.settings()
    target = detector.target if isinstance(detector, UserCode) else None
    path = getattr(detector, "path", None)
    if not isinstance(target, Target | None) or not isinstance(path, str | os.PathLike | None):
        raise InputError("the detector is an object in memory, which a recipe cannot name")
    if target is not None and target.file is not None and target.file != folder / f"{target.module}.py":
        table["target"] = f"{_relative(target.file, folder)}:{target.name}"
    if path is not None and os.path.exists(path):
        table["path"] = _relative(Path(path), folder)
    return table


def _text(options: dict[str, Any], key: str) -> str:
    value = options[key]
    if not isinstance(value, str):
        raise InputError(f"{key} is {value!r}, but must be text in quotes")
    return value


def _relative(file: Path, folder: Path) -> str:
    return Path(os.path.relpath(file, folder)).as_posix()
