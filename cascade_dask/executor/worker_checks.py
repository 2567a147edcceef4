"""Checks the Python and the packages of a scheduler or of workers that others have set up."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cloudpickle

from cascade_dask.errors import SetupError, cause

if TYPE_CHECKING:
    from distributed import Client

# Objects of these travel as pickles, so their versions must be the same everywhere.
_SAME = ("cascade-dask", "dask", "distributed")
_PRESENT = ("numpy", "scipy", "pyarrow", "tensorstore", "imagecodecs", "fsspec")


def _version_reader() -> Callable[..., dict[str, str | None]]:
    """A function that reads versions. Being nested, it travels by value, so it runs where this package is missing."""

    def versions(packages: list[str]) -> dict[str, str | None]:
        import sys
        from importlib import metadata

        found: dict[str, str | None] = {"Python": "{}.{}".format(*sys.version_info)}
        for name in packages:
            try:
                found[name] = metadata.version(name)
            except metadata.PackageNotFoundError:
                found[name] = None
        return found

    return versions


def check_packages(client: Client, workers: list[str] | None, needs_torch: bool) -> None:
    """Raise SetupError if one of `workers` cannot run our tasks. None means the scheduler, which unpickles them."""
    packages = [*_SAME, *_PRESENT]
    if needs_torch:
        packages.append("torch")
    read = _version_reader()
    ours = read(packages)
    if workers is None:
        answers = {"the scheduler": client.run_on_scheduler(read, packages)}
    else:
        answers = client.run(read, packages, workers=workers, on_error="return")
    for where, theirs in answers.items():
        who = where if workers is None else f"the worker {where}"
        if isinstance(theirs, OSError):
            continue  # It has left.
        if isinstance(theirs, BaseException):
            raise SetupError(
                f"{who} cannot run this machine's code, and needs Python {ours['Python']}: {cause(theirs)}"
            )
        for name, version in theirs.items():
            if version is None and ours[name]:
                raise SetupError(f"{who} lacks {name}. Install {name}=={ours[name]} there.")
            if name in ("Python", *_SAME) and version != ours[name]:
                raise SetupError(f"{who} has {name} {version}, but needs {ours[name]}, as on this machine")


def run_on(client: Client, workers: list[str], function: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """The result of a call on each of `workers` that answers. It does not wait behind their tasks."""
    call = cloudpickle.dumps((function, args))
    answers: dict[str, Any] = client.run(_in_thread, call, workers=workers, on_error="ignore")
    return answers


async def _in_thread(call: bytes) -> Any:
    function, args = pickle.loads(call)
    return await asyncio.to_thread(function, *args)
