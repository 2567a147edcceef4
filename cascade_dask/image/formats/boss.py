"""`bossdb://collection/experiment/channel[/resolution]`: the channel's bucket if it has one, and else cutouts."""

import configparser
import dataclasses
import json
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np

from cascade_dask.errors import CascadeWarning, InputError
from cascade_dask.geometry import Box, Shape
from cascade_dask.image import Array
from cascade_dask.image.formats.stored import ChunkedArray, StoredArray, unpacked
from cascade_dask.image.formats.stored_image import StoredImage, StoredLevel
from cascade_dask.storage.location import Location
from cascade_dask.storage.remote import web
from cascade_dask.storage.threads import map_in_threads

_ADDRESS = re.compile(
    r"boss(?:db)?://(?:(?P<protocol>https?)://(?P<host>[^/]+)/)?"
    r"(?P<collection>[^/]+)/(?P<experiment>[^/]+)/(?P<channel>[^/?]+)(?:/(?P<resolution>\d+))?/?(?:\?.*)?"
)
_PUBLIC = {"protocol": "https", "host": "api.bossdb.io", "token": "public"}
_CUTOUTS_AT_ONCE = 8
# The server may first have to fetch a cutout's cuboids from its own storage.
_CUTOUT_SILENCE_FACTOR = 4


@dataclass(frozen=True)
class PrecomputedChannel:
    """A channel that is stored as a precomputed volume, of which the scales from `first` on are wanted."""

    name: str
    volume: Location
    first: int


@dataclass(eq=False)
class Cutouts(ChunkedArray):
    """One resolution as t, z, y, x from the index 0, so that chunks are the server's cuboids.

    Nothing before `start` is in the coordinate frame, and the server refuses to be asked for it.
    """

    start: Shape

    def fetch(self, indices: list[Shape]) -> list[Array | None]:
        batches = (indices[at : at + _CUTOUTS_AT_ONCE] for at in range(0, len(indices), _CUTOUTS_AT_ONCE))
        return [chunk for batch in batches for chunk in map_in_threads(self.chunk, batch, remote=True)]

    def chunk(self, index: Shape) -> Array:
        whole = self.chunk_box(index)
        box = whole.intersect(Box(self.start, self.shape))
        t, z, y, x = (f"{start}:{stop}" for start, stop in zip(box.lo, box.hi, strict=True))
        ranges = [x, y, z, t] if self.shape[0] > 1 else [x, y, z]
        url = f"{self.location.url}/{'/'.join(ranges)}/"
        body = _get(url, self.location.options, "application/blosc", _CUTOUT_SILENCE_FACTOR)
        # Blosc trusts its header of 16 bytes, whose last four give the compressed size.
        if len(body) < 16 or int.from_bytes(body[12:16], "little") != len(body):
            raise OSError(f"the cutout {url} is truncated or is not a blosc buffer")
        voxels = unpacked(imagecodecs.blosc_decode(body), self.dtype, box.shape, f"the cutout {url}")
        return voxels if box == whole else np.pad(voxels, [(a - b, 0) for a, b in zip(box.lo, whole.lo, strict=True)])


@dataclass(eq=False)
class _FromStart(StoredArray):
    """The part of `cutouts` that lies in the coordinate frame, counted from the frame's `start`."""

    cutouts: StoredArray
    start: Shape

    def read(self, box: Box) -> Array:
        return self.cutouts.read(Box.between(*np.add(box, self.start)))

    def through(self, wrap: Callable[[StoredArray], StoredArray]) -> StoredArray:
        return dataclasses.replace(self, cutouts=wrap(self.cutouts))


def _get(url: str, login: dict[str, str], accept: str = "application/json", silence_factor: float = 1) -> bytes:
    headers = {"Authorization": f"Token {login['token']}", "Accept": accept}
    return web.get(web.Web(url, {}).address(), headers, silence_factor).whole()


def _login(given: dict[str, str], section: str) -> dict[str, str]:
    """The protocol, host and token: those `given`, or else those of intern's file, or else of its variables."""
    found = {key: value for key in _PUBLIC if (value := os.environ.get(f"INTERN_{key.upper()}"))}
    file = configparser.ConfigParser(interpolation=None)
    try:
        if file.read(os.path.expanduser("~/.intern/intern.cfg")):
            found = next((dict(file[name]) for name in (section, "Default") if name in file), {})
    except configparser.Error:  # Its text would show the line, which may be the token.
        raise InputError("~/.intern/intern.cfg is not an INI file with a [Default] section") from None
    found = _PUBLIC | found
    # A token goes only to the host that it was kept for.
    if given.get("host", found["host"]) != found["host"]:
        return _PUBLIC | given
    return found | given


def open_boss(address: str, options: dict[str, Any]) -> StoredImage | PrecomputedChannel:
    """The layout of a channel that is read in cutouts, or the volume in a bucket that holds it."""
    if not (match := _ADDRESS.fullmatch(address)):
        raise InputError(f"the address is {address}, but must be bossdb://collection/experiment/channel")
    collection, experiment, channel, resolution = match.group("collection", "experiment", "channel", "resolution")
    given = {key: str(options[key]) for key in _PUBLIC if key in options}
    if "key" in options:
        given.pop("token", None)  # Beside an S3 key, a token is that key's.
    if match["host"]:
        given |= {"protocol": match["protocol"], "host": match["host"]}
    project = _login(given, "Project Service")
    volume = _login(given, "Volume Service")
    path = f"{collection}/{experiment}/{channel}"
    name = f"bossdb://{path}" + (f"/{resolution}" if resolution else "")

    def url(login: dict[str, str], tail: str) -> str:
        return f"{login['protocol']}://{login['host']}/v1/{tail}"

    def ask(tail: str, login: dict[str, str] = project) -> Any:
        try:
            return json.loads(_get(url(login, tail), login))
        except PermissionError as error:
            raise InputError(
                f"{name} is private, or the token is wrong: {error}. Put a token in ~/.intern/intern.cfg or "
                "INTERN_TOKEN."
            ) from None

    parent = f"collection/{collection}/experiment/{experiment}"
    about = ask(f"{parent}/channel/{channel}")
    # A channel in the server's default bucket names none, and is read in cutouts like any other.
    if about.get("storage_type") == "cloudvol" and about.get("bucket") and about.get("cv_path"):
        bucket_options = {key: value for key, value in options.items() if key not in given}
        place = Location.of(f"s3://{about['bucket']}/{about['cv_path'].strip('/')}", bucket_options)
        return PrecomputedChannel(name, place, int(resolution) if resolution else 0)
    series = ask(parent)
    frame = ask(f"coord/{series['coord_frame']}")
    pyramid = ask(f"downsample/{path}", volume)
    base = int(about.get("base_resolution") or 0)
    # Levels are listed whether or not they were built, and those that were not read as zeros.
    built = range(base, max(len(pyramid["extent"]), base + 1) if pyramid["status"] == "DOWNSAMPLED" else base + 1)
    first = int(resolution) if resolution else base
    if first not in built:
        raise InputError(f"{name} has no resolution {first}; those built are {', '.join(map(str, built))}")
    cutouts = Location(url(volume, f"cutout/{path}"), {"token": volume["token"]})
    template = Cutouts((series.get("num_time_samples") or 1,), np.dtype(about["datatype"]), (), 0, cutouts, ())
    levels = _levels(name, template, frame, pyramid, range(first, built.stop))
    return StoredImage(name, levels, "tzyx", (None, *[frame["voxel_unit"]] * 3))


def _levels(name: str, template: Cutouts, frame: dict[str, Any], pyramid: Any, wanted: range) -> list[StoredLevel]:
    """The `wanted` resolutions, as far as the server lets them be read. Its vectors are x, y, z."""
    corner, size = (np.array([frame[f"{axis}_{key}"] for axis in "zyx"]) for key in ("start", "voxel_size"))
    levels: list[StoredLevel] = []
    for level in wanted:
        stop, cuboid, voxel = (pyramid[key][str(level)][::-1] for key in ("extent", "cuboid_size", "voxel_size"))
        factors = np.rint(np.divide(voxel, pyramid["voxel_size"]["0"][::-1])).astype(int)
        if (corner // factors < corner).any():
            problem = (
                f"the frame of {name} does not start at 0, and the server checks every resolution against it, so "
                f"resolution {level} and coarser ones cannot be read whole"
            )
            if not levels:
                raise InputError(problem)
            warnings.warn(f"{problem}; they will be computed", CascadeWarning, stacklevel=2)
            break
        start = (0, *(corner // factors).tolist())
        cutouts = dataclasses.replace(
            template,
            shape=(*template.shape, *map(int, stop)),
            chunks=(1, *cuboid),
            location=template.location / str(level),
            start=start,
        )
        array = _FromStart(Box(start, cutouts.shape).shape, cutouts.dtype, cutouts.chunks, 0, cutouts, start)
        levels.append(StoredLevel.offset_by(array, [1, *size * factors], start))
    return levels
