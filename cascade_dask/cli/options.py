"""Arguments and options that several commands share."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from cascade_dask.errors import InputError

if TYPE_CHECKING:
    from cascade_dask.image import Image

Recipe = Annotated[Path, Argument(help="A TOML recipe.", show_default=False)]
ImagePath = Annotated[
    str, Argument(metavar="IMAGE", help='A path or URL, or one for each level, as "FINE + COARSE".', show_default=False)
]
RunFolder = Annotated[str, Argument(metavar="RUN", help="A run's output folder, local or a URL.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Dense = Annotated[bool, Option("--dense", help="Run the last stage without its gates, on every block under any mask.")]
Region = Annotated[str | None, Option(help="Level-0 voxels, as in z=0:64,y=0:2048.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in the output folder.")]
Workers = Annotated[int | None, Option(help="Local worker processes; one a core by default.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Use a running Dask scheduler.")]
Cluster = Annotated[Path | None, Option(metavar="FILE", help="Start the cluster that a TOML file describes.")]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
Storage = Annotated[
    list[str] | None,
    Option("--storage", metavar="KEY=VALUE", help="An option for URLs, such as endpoint_url=URL. May repeat."),
]


def _value(text: str) -> Any:
    """A number, true, false or table where `text` reads as one."""
    try:
        return json.loads(
            text.lower() if text.lower() in ("true", "false") else re.sub(r"^(\s*-?)\.", r"\g<1>0.", text)
        )
    except ValueError:
        return text.strip()


def comma_list(text: str | None) -> list[Any] | None:
    return None if text is None else [_value(part) for part in text.split(",")]


def storage_options(pairs: list[str] | None) -> dict[str, Any] | None:
    if not all("=" in pair for pair in pairs or ()):
        raise InputError("--storage takes KEY=VALUE")
    split = (pair.split("=", 1) for pair in pairs or ())
    # A key or a secret may be all digits.
    return {key: text if key in ("key", "secret", "token") else _value(text) for key, text in split} or None


@dataclass(frozen=True)
class Opening:
    """How to open an image. In a command, the parameter `opening` stands for an option for each field."""

    axes: Annotated[str | None, Option(help="The stored axes, as in zyx or yxc, if the file does not say.")] = None
    channel: Annotated[str | None, Option(help="Use these channels, by index or name, with commas between.")] = None
    time: Annotated[int | None, Option(help="Keep one time point.")] = None
    series: Annotated[str | None, Option(help="Which image of a file that holds several.")] = None
    voxel_size: Annotated[
        str | None,
        Option(help="Level 0's, in micrometres, as in 5,2,2 or z=5,y=2,x=2; or every level's, with + between."),
    ] = None
    storage: Storage = None

    @property
    def storage_options(self) -> dict[str, Any] | None:
        return storage_options(self.storage)

    def open(self, path: str, **own: Any) -> Image:
        """`own` are this image's options from a cohort's table, which replace those of the command."""
        from cascade_dask.image.formats import open_image

        sizes: Any = [comma_list(part or None) for part in re.split(r"(?<![eE])\+", self.voxel_size or "")]
        given: dict[str, Any] = {
            "axes": self.axes,
            "channel": comma_list(self.channel),
            "time": self.time,
            "series": self.series,
            "voxel_size": sizes if len(sizes) > 1 else sizes[0],
        }
        return open_image(path, **given | own, storage_options=self.storage_options)


AS_STORED = Opening()


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as Typer must see it, with the fields of `Opening` in place of `opening`."""
    own, fields = (inspect.signature(item, eval_str=True).parameters for item in (command, Opening))
    if "opening" not in own:
        return command

    def called(**values: Any) -> None:
        opening = Opening(**{name: values.pop(name) for name in fields})
        command(opening=opening, **values)

    parameters = [item for name in own for item in (fields.values() if name == "opening" else [own[name]])]
    called.__name__, called.__doc__ = command.__name__, command.__doc__
    called.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return called
