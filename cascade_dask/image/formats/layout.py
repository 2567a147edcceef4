"""What a format's module reports: arrays as they are stored, and what their axes mean."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cascade_dask.errors import InputError, cause
from cascade_dask.geometry import Shape
from cascade_dask.image.formats.stored import Stored

Series = int | str | None

_AXIS_WORDS = {"channel": "c", "channels": "c", "band": "c", "c^": "c", "c'": "c", "time": "t"}


@dataclass(frozen=True)
class StoredLevel:
    """Each tuple has an entry per stored axis, if the file has it.

    `translation` is the first voxel's centre. `origin` is its index, in formats that do not count from 0.
    """

    array: Stored
    scale: tuple[float, ...] | None = None
    translation: tuple[float, ...] | None = None
    origin: Shape | None = None

    @classmethod
    def offset_by(cls, array: Stored, scale: Iterable[float], origin: Iterable[int]) -> "StoredLevel":
        """A level whose voxel `i` spans `i` to `i + 1` times its scale, with `i` counted from `origin`."""
        scale, origin = tuple(map(float, scale)), tuple(map(int, origin))
        return cls(array, scale, tuple((i + 0.5) * s for i, s in zip(origin, scale, strict=True)), origin)


class Missing(NamedTuple):
    """Planes that a file lists but does not hold, each by its index on the leading axes, and what to do about it."""

    planes: Sequence[Shape]
    remedy: str


@dataclass(frozen=True)
class Layout:
    """Levels from fine to coarse. `axes` has a letter of "tczyx" per stored axis, or is None if unknown.

    `paths` are the files, folders or URLs that the voxels are read from. None stands for `location` alone.
    `sizes_um` is level 0's voxel size by the axis' name, for formats that state it apart from the stored axes.
    `doubt` says why `axes` cannot be relied on, so that the user must give them.
    """

    location: str
    levels: list[StoredLevel]
    axes: str | None = None
    units: tuple[str | None, ...] | None = None
    channel_names: tuple[str, ...] = ()
    paths: tuple[str, ...] | None = None
    sizes_um: Mapping[str, float] = field(default_factory=dict)
    missing: Missing | None = None
    doubt: str | None = None

    @property
    def all_paths(self) -> tuple[str, ...]:
        return (self.location,) if self.paths is None else tuple(dict.fromkeys(self.paths))


def axis_letters(names: Iterable[Any] | None) -> str | None:
    """A letter for each of the axes that a file names, if all are known.

    Where some are not, but one is a channel or a time, the others get a "?", so that they are not taken for z, y, x.
    """
    words = [_AXIS_WORDS.get(word := str(name).lower(), word) for name in names or []]
    letters = "".join(word if word in set("tczyx") else "?" for word in words)
    if "?" in letters:
        return letters if set(letters) & set("tc") else None
    return letters if letters and len(set(letters)) == len(letters) else None


@contextmanager
def well_formed(file: object) -> Iterator[None]:
    """Tell the errors of walking through metadata as a fault of the `file` that holds it."""
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else f"an entry is amiss ({cause(error)})"
        raise InputError(
            f"the metadata in {file} is malformed: {problem}. Correct it, or write the image again."
        ) from None


def pick_series(where: object, names: Sequence[str], series: Series) -> int:
    """The index of the image that `series` names, by name or by position."""
    if series is None and len(names) == 1:
        return 0
    if series in names:
        return names.index(series)
    if str(series).isdecimal() and int(str(series)) < len(names):
        return int(str(series))
    if list(names) == [""]:
        raise InputError(f"{where} holds one image, so series (--series) {series!r} must be left out")
    choices = ", ".join(str(i) if name in ("", str(i)) else f"{i} ({name})" for i, name in enumerate(names[:50]))
    problem = f"holds {len(names)} images" if series is None else f"has no series {series!r}"
    raise InputError(f"{where} {problem}. Choose with series (--series): {choices}{', …' * (len(names) > 50)}")
