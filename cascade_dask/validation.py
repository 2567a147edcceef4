"""Checks on the values that users give, each with a message that names the key."""

import difflib
import math
import os
import tomllib
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from cascade_dask.errors import InputError, wrap_errors

MAX_TOML_BYTES = 2**20
LEVEL_SEPARATOR = " + "
# NAME_MAX of the usual file systems.
_LONGEST_NAME = 255


def number(key: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{key} is {value!r}, but must be a number")
    if not low <= float(value) <= high:
        limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{key} is {value}, but must be {limits}")
    return float(value)


def whole(key: str, value: Any, low: int = 0, high: float = math.inf) -> int:
    """`value` as an integer from `low` to `high`."""
    if not number(key, value, low, high).is_integer():
        raise InputError(f"{key} is {value}, but must be a whole number")
    return int(value)


def recall(value: Any) -> float:
    """`value` as a recall to calibrate for, between 0 and 1."""
    if not 0 < number("recall", value) < 1:
        raise InputError(f"recall is {value}, but must lie between 0 and 1, as 0.99 does. For 1, run dense.")
    return float(value)


def flag(key: str, value: Any) -> bool:
    """`value`, which must be true or false."""
    if not isinstance(value, bool):
        raise InputError(f"{key} is {value!r}, but must be true or false")
    return value


def folded(text: Any) -> str:
    """A name without what differs between ways of typing it: letter case, outer spaces and Unicode's forms."""
    return unicodedata.normalize("NFKC", str(text)).strip().casefold()


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the right spelling of `word`, or all the choices."""
    known = list(known)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"The choices are {', '.join(known)}." if known else "There are none to give."


def choice(key: str, value: Any, known: Collection[str]) -> str:
    """The member of `known` that `value` spells, in any letter case."""
    word = str(value).strip().lower()
    if word not in known:
        raise InputError(f"{key} {value!r} is unknown. {nearest(word, known)}")
    return word


def listed(value: Any) -> list[Any]:
    """The items of a list, tuple or array, or else `value` alone."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple) else [value]


def level_paths(text: str) -> list[str]:
    """The paths in "fine + coarse". Text that names a file as it stands is one path."""
    if os.path.exists(os.path.expanduser(text)) or LEVEL_SEPARATOR not in text:
        return [text]
    return [part.strip() for part in text.split(LEVEL_SEPARATOR)]


def per_axis(key: str, value: Any, axes: tuple[str, ...], time: Any) -> tuple[Any, ...]:
    """One entry for each of `axes`, from one value, or one per axis with or without `t`.

    Where `t` is not given its entry is `time`.
    """
    values = listed(value)
    spatial = [name for name in axes if name != "t"]
    are_others_bare = all(isinstance(entry, Real) and entry != 0 for entry in values[:-1])
    if len(values) > 1 and isinstance(values[-1], str) and are_others_bare:
        raise InputError(
            f"{key} has a unit on its last entry only, {values[-1]!r}. Write the unit on each, or on none."
        )
    if len(values) == 1:
        values *= len(spatial)
    if len(values) == len(spatial):
        return (time, *values) if "t" in axes else tuple(values)
    if len(values) == len(axes):
        return tuple(values)
    raise InputError(f"{key} has {len(values)} entries, but needs one, or one for each of {', '.join(spatial)}")


def table(key: str, value: Any) -> None:
    """Refuse a `value` that is neither a mapping nor None."""
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{key} is {value!r}, but must be a table of names and values")


def known(table: dict[str, Any], keys: Iterable[str], where: str) -> dict[str, Any]:
    """`table` with its keys in lower case, each of which must be among `keys`."""
    keys = list(keys)
    options = {}
    for key, value in table.items():
        if key.lower() not in keys:
            raise InputError(f"the key {key!r} is unknown {where}. {nearest(key, keys)}")
        if key.lower() in options:
            raise InputError(f"the key {key.lower()!r} is given twice {where}")
        options[key.lower()] = value
    return options


def path(what: str, value: Any, folder: Path | None = None) -> Path:
    """`value` as an absolute local path that the system can look up, from `folder` or the current one.

    `~` is expanded, and links are kept. The path need not exist.
    """
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InputError(f"{what} is {value!r}, but must be a path")
    text = os.path.expanduser(value)
    with wrap_errors(f"{what} {text!r} is no usable path"):
        found = Path(folder or "", text).absolute()
        for name in found.parts:
            if len(os.fsencode(name)) > _LONGEST_NAME:
                raise InputError(
                    f"{what} has a name of {len(os.fsencode(name))} bytes, {name[:20]}…, but the most is "
                    f"{_LONGEST_NAME}. Give a shorter one."
                )
        # A leading ~ that was not expanded names an unknown user, unless a file has that name.
        first = Path(text).parts[0] if text.startswith("~") else None
        if first and not os.path.lexists(Path(folder or "", first)):
            raise InputError(f"{what} is {text!r}, but there is no user {first[1:]!r}. Your own home folder is ~/.")
        with suppress(FileNotFoundError, NotADirectoryError):
            found.stat()  # Fails on a loop of links.
        found.resolve()
    return found


def toml(what: str, source: str | os.PathLike[str]) -> tuple[Path, dict[str, Any]]:
    """A TOML file and its content. `what` says what it should be."""
    file = path(f"the {what}", source)
    if not file.is_file():
        problem = "is not a file" if file.exists() else "does not exist"
        raise InputError(f"the {what} {os.fspath(source)!r} {problem}")
    if file.stat().st_size > MAX_TOML_BYTES:
        raise InputError(f"{file} is over {MAX_TOML_BYTES:,} bytes, so it is no {what}")
    with wrap_errors(f"the {what} {file} is not TOML in UTF-8"):
        return file, tomllib.loads(file.read_text(encoding="utf-8-sig"))
