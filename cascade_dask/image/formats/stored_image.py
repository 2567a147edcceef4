"""What a format reports of an image: its arrays as they are stored, and what their axes mean."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cascade_dask.errors import InputError, cause
from cascade_dask.geometry import Shape
from cascade_dask.image.formats.stored import StoredArray

Series = int | str | None

_AXIS_WORDS = {"channel": "c", "channels": "c", "band": "c", "c^": "c", "c'": "c", "time": "t"}
_LISTED_SERIES = 50


@dataclass(frozen=True)
class StoredLevel:
    """One resolution of a `StoredImage`. Each tuple has an entry for each stored axis.

    Parameters
    ----------
    array : StoredArray
        The voxels, such as `library_array` gives.
    scale : tuple of float, optional
        The size of a voxel, in the image's `units`. Without it, the factor to level 0 comes from the shapes.
    translation : tuple of float, optional
        The centre of the first voxel, in the same units.
    origin : tuple of int, optional
        The index of the first voxel, in a format that does not count from 0.
    """

    array: StoredArray
    scale: tuple[float, ...] | None = None
    translation: tuple[float, ...] | None = None
    origin: Shape | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.array, StoredArray):
            raise InputError(
                f"a StoredLevel was given a {type(self.array).__name__}. Make its array with library_array."
            )

    @classmethod
    def offset_by(cls, array: StoredArray, scale: Iterable[float], origin: Iterable[int]) -> "StoredLevel":
        """A level whose voxel `i` spans `i` to `i + 1` times its scale, with `i` counted from `origin`."""
        sizes = tuple(map(float, scale))
        first = tuple(map(int, origin))
        centre = tuple((index + 0.5) * size for index, size in zip(first, sizes, strict=True))
        return cls(array, sizes, centre, first)


class MissingPlanes(NamedTuple):
    """Planes that a file lists but does not hold, each by its index on the leading axes, and what to do about it."""

    planes: Sequence[Shape]
    remedy: str


@dataclass(frozen=True)
class StoredImage:
    """An image as its format stores it, before the user's options are applied.

    Parameters
    ----------
    location : str
        The path or URL from which it can be opened again, without credentials.
    levels : list of StoredLevel
        Its resolutions, from fine to coarse.
    axes : str, optional
        A letter of "tczyx" for each stored axis. Without it, up to three axes are taken for z, y and x.
    units : tuple of str or None, optional
        For each stored axis, the unit of the levels' `scale` and `translation`.
    channel_names : tuple of str, optional
        A name for each channel.
    paths : tuple of str, optional
        All the files, folders or URLs that the voxels are read from. No command writes over them, and a run notices
        when they change. By default, `location` alone.
    sizes_um : mapping, optional
        The size of a voxel of level 0 in micrometres, by the name of the axis. It takes the place of that level's
        `scale` and of `units`.
    missing : MissingPlanes, optional
        The planes that are absent. The image is refused unless the user's options leave them out.
    axes_problem : str, optional
        Why `axes` cannot be relied on. The image is refused with this message unless the user gives them.
    """

    location: str
    levels: list[StoredLevel]
    axes: str | None = None
    units: tuple[str | None, ...] | None = None
    channel_names: tuple[str, ...] = ()
    paths: tuple[str, ...] | None = None
    sizes_um: Mapping[str, float] = field(default_factory=dict)
    missing: MissingPlanes | None = None
    axes_problem: str | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(level, StoredLevel) for level in self.levels):
            raise InputError("the levels of a StoredImage must each be a StoredLevel")
        if not isinstance(self.sizes_um, Mapping):
            raise InputError(f'sizes_um is {self.sizes_um!r}, but must name its axes, as in {{"y": 0.5, "x": 0.5}}')

    @property
    def all_paths(self) -> tuple[str, ...]:
        return (self.location,) if self.paths is None else tuple(dict.fromkeys(self.paths))


def axis_letters(names: Iterable[Any] | None) -> str | None:
    """A letter for each of the axes that a file names, or None if the names say nothing of use.

    Where some are unknown, but one is a channel or a time, the unknown get a "?", so that they are not taken for z,
    y and x.
    """
    words = [str(name).lower() for name in names or []]
    words = [_AXIS_WORDS.get(word, word) for word in words]
    letters = "".join(word if word in set("tczyx") else "?" for word in words)
    if "?" in letters:
        return letters if set(letters) & set("tc") else None
    return letters if letters and len(set(letters)) == len(letters) else None


@contextmanager
def well_formed(file: object) -> Iterator[None]:
    """Report the errors of walking through metadata as a fault of the `file` that holds it."""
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
    choices = [str(i) if name in ("", str(i)) else f"{i} ({name})" for i, name in enumerate(names[:_LISTED_SERIES])]
    if len(names) > _LISTED_SERIES:
        choices.append("…")
    problem = f"holds {len(names)} images" if series is None else f"has no series {series!r}"
    raise InputError(f"{where} {problem}. Choose with series (--series): {', '.join(choices)}")
