"""What a format is: how its files are recognised, and a function that opens one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from cascade_dask.errors import InputError
from cascade_dask.image.formats.stored_image import Series, StoredImage, pick_series
from cascade_dask.storage.location import Location

Signature = bytes | tuple[int, bytes]
"""The bytes with which a file begins, or an offset and the bytes that it has there."""

SIGNATURE_BYTES = 2**10
"""How much of a file's start is read to look for signatures."""


@dataclass(frozen=True)
class Format:
    """A format of image files. Add one with `register_format`, or by an entry point in `cascade_dask.formats`.

    Parameters
    ----------
    name : str
        What messages call the format.
    open : callable
        Takes an `OpenRequest`, and returns a `StoredImage`. It returns None if the file is not of this format after
        all, and other formats are then tried. Import the format's library inside it, so that it loads only if needed.
    suffixes : sequence of str, optional
        How the names of its files end, in lower case, such as ".nii.gz".
    signatures : sequence of bytes or of (int, bytes), optional
        What its files begin with, or hold at an offset in their first 1,024 bytes. These are looked for only in a
        file whose suffix no format has taken.
    is_own_folder : callable, optional
        For a format whose images are folders. Takes an `OpenRequest`, and returns whether the folder is one of them.
    schemes : sequence of str, optional
        For a service with addresses of its own, such as "bossdb" for `bossdb://...`.
    has_series : bool, default False
        Whether a file can hold several images, of which `open` picks one. If not, the option `series` is refused.
    """

    name: str
    open: Callable[[OpenRequest], StoredImage | None]
    _: KW_ONLY
    suffixes: Sequence[str] = ()
    signatures: Sequence[Signature] = ()
    is_own_folder: Callable[[OpenRequest], bool] | None = None
    schemes: Sequence[str] = ()
    has_series: bool = False

    def __post_init__(self) -> None:
        for key in ("suffixes", "signatures", "schemes"):
            if isinstance(value := getattr(self, key), str | bytes):
                raise InputError(f"{key} of the format {self.name} is {value!r}, but must be a list: [{value!r}]")
        if not (self.suffixes or self.signatures or self.is_own_folder or self.schemes):
            raise InputError(
                f"no file can be recognised as {self.name}. Give suffixes, signatures, is_own_folder or schemes."
            )
        if any(offset + len(expected) > SIGNATURE_BYTES for offset, expected in self._placed_signatures()):
            raise InputError(f"the signatures of the format {self.name} must lie in the first {SIGNATURE_BYTES} bytes")

    def matches_name(self, name: str) -> bool:
        return name.lower().endswith(tuple(suffix.lower() for suffix in self.suffixes))

    def matches_content(self, start: bytes) -> bool:
        """Whether a file that begins with `start` has one of the signatures."""
        return any(start.startswith(expected, offset) for offset, expected in self._placed_signatures())

    def matches_folder(self, request: OpenRequest) -> bool:
        return self.is_own_folder is not None and self.is_own_folder(request)

    def _placed_signatures(self) -> list[tuple[int, bytes]]:
        return [(0, signature) if isinstance(signature, bytes) else signature for signature in self.signatures]


ZARR_DOCUMENTS = ("zarr.json", ".zattrs", ".zarray", ".zgroup")
N5_DOCUMENT = "attributes.json"
PRECOMPUTED_DOCUMENT = "info"


@dataclass(eq=False)
class OpenRequest:
    """The file or folder that a format is asked to open, and the options that bear on it.

    Attributes
    ----------
    location : Location
        Where it is. `location.open()` gives a seekable binary file, on a disk or on a server, and
        `location / name` is a file in the folder. `str(location)` holds no credentials.
    series : int, str or None
        The option `series`, as the user gave it. See `pick_series`.
    marked : bool
        Whether it is a mask or labels, for which a palette's indices are wanted and not its colours.
    """

    location: Location
    series: Series = None
    marked: bool = False

    def __post_init__(self) -> None:
        self.refusal: PermissionError | None = None
        """The server's refusal of `documents`, if there was one."""

    @property
    def path(self) -> str:
        """The path on a disk, for a library that reads nothing else. A URL is refused."""
        if not self.location.is_local:
            raise InputError(f"{self.location} is in a format that is read only from a disk. Copy it to one.")
        return self.location.url

    @cached_property
    def names(self) -> list[str]:
        """The names of what the folder holds, without hidden files."""
        return self.location.names()

    @cached_property
    def documents(self) -> dict[str, Any]:
        """The folder's JSON files of Zarr, N5 and precomputed, by name. A server is asked for all at once."""
        try:
            return self.location.documents(*ZARR_DOCUMENTS, N5_DOCUMENT, PRECOMPUTED_DOCUMENT)
        except PermissionError as error:
            # A bucket that cannot be listed refuses the keys that it lacks, and an N5 group may have no file.
            self.refusal = error
            return {}

    def pick_series(self, names: Sequence[str]) -> int:
        """The index of the image that the user chose, given the `names` of all. Without a choice, there must be one."""
        return pick_series(self.location, names, self.series)
