"""The folder that training writes. It appears only once every level is trained."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from cascade_dask import recipe
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.storage.atomic import temporary_beside
from cascade_dask.storage.contents import Contents
from cascade_dask.storage.folder import Folder
from cascade_dask.storage.guard import OutputKind, check_entries, check_output, file_contains, places_of

RECIPE = "recipe.toml"
REPORT = "training.json"
CHECKPOINT = "checkpoint.safetensors"
CHECKPOINT_KEY = "cascade-dask checkpoint"
"""Names a checkpoint's notes in its metadata, which safetensors puts first in the file."""

_FILES = Contents(*map(re.escape, (RECIPE, REPORT, CHECKPOINT)), r"level-\d+\.safetensors")


def model_name(level: int) -> str:
    return f"level-{level}.safetensors"


def check(out: str | os.PathLike[str], sources: Iterable[Any], overwrite: bool) -> Path:
    """The real path of the output folder. `sources` are the images and the labels, as the user gave them."""
    # An unfinished training resumes without `overwrite`, so `_earlier` is left to ask for it.
    folder = check_output(out, _TRAINING, places_of(sources), overwrite=True)
    with wrap_errors(f"the output folder {folder} cannot be read"):
        _earlier(folder, overwrite)
    return folder


@contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """A scratch folder beside `out`, whose files move into `out` if all goes well."""
    failure = f"the output folder {out} cannot be written"
    with ExitStack() as stack:
        with wrap_errors(failure):
            _earlier(out, overwrite)
            scratch = stack.enter_context(temporary_beside(out))
            scratch.mkdir()
        yield scratch
        with wrap_errors(failure):
            # The recipe goes first and comes last, so that it never names a model of another training. The report
            # does the opposite, since it says which models are ours.
            for file in sorted(_earlier(out, overwrite), key=lambda file: (file.name != RECIPE, file.name == REPORT)):
                file.unlink()
            out.mkdir(exist_ok=True)
            for file in sorted(scratch.iterdir(), key=lambda file: (file.name == RECIPE, file.name != REPORT)):
                os.replace(file, out / file.name)


def _models(out: Path) -> set[str]:
    """The models that a folder's training.json names; none if that is not a training's."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        report = json.loads((out / REPORT).read_bytes())
        if "format_version" in report:
            return {model_name(part["level"]) for part in report.get("levels", [report])}
    return set()


def _own_files(out: Path) -> list[Path]:
    """The files in `out` that a training wrote. A user's file under one of a training's names is refused."""
    check_entries(out, _FILES)
    models = _models(out)
    files = [out / entry.name for entry in _FILES.walk(out) if entry.is_own]
    for file in files:
        if file.name == CHECKPOINT:
            is_ours = file_contains(CHECKPOINT_KEY.encode())(file)
        elif file.name == RECIPE:
            is_ours = bool(models) and recipe.RECIPE.recognises(file)
        else:
            is_ours = file.name in models or (file.name == REPORT and bool(models))
        if not is_ours:
            raise InputError(f"{out} holds {file.name}, which no earlier training wrote. Choose a new or empty folder.")
    return files


def _is_training(out: Path) -> bool:
    if not _own_files(out) and (others := Folder.of(out).names()):
        raise InputError(f"{out} holds {others[0]}, and no earlier training. Choose a new or empty folder.")
    return True


_TRAINING = OutputKind("a training", _is_training, _FILES)


def _earlier(out: Path, overwrite: bool) -> list[Path]:
    """The files of an earlier training, which may be replaced."""
    files = [file for file in _own_files(out) if file.name != CHECKPOINT]
    if files and not overwrite:
        raise InputError(f"{out} holds an earlier training. Choose another folder, or replace it with --overwrite.")
    return files
