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
Workers = Annotated[
    int | None, Option(help="Local worker processes; one a core by default. With 0, all runs in this process.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Use a running Dask scheduler.")]
Cluster = Annotated[Path | None, Option(metavar="FILE", help="Start the cluster that a TOML file describes.")]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
Storage = Annotated[
    list[str] | None,
    Option("--storage", metavar="KEY=VALUE", help="An option for URLs, such as endpoint_url=URL. May repeat."),
]


def parse_value(text: str) -> Any:
    """A number, true, false or a table where `text` reads as one, and otherwise the text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        # JSON wants a digit before the decimal point.
        return json.loads(re.sub(r"^(\s*-?)\.", r"\g<1>0.", text))
    except ValueError:
        return text.strip()


def comma_list(text: str | None) -> list[Any] | None:
    """The values of an option that has commas between them, or None if it was not given."""
    return None if text is None else [parse_value(part) for part in text.split(",")]


def storage_options(pairs: list[str] | None) -> dict[str, Any] | None:
    """The options that --storage gave, or None if it gave none."""
    if not pairs:
        return None
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise InputError("--storage takes KEY=VALUE")
        # A key or a secret may be all digits.
        options[key] = text if key in ("key", "secret", "token") else parse_value(text)
    return options


@dataclass(frozen=True)
class ImageArguments:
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
        """The image at `path`. `own` are its options from a cohort's list, which replace those of the command."""
        from cascade_dask.image.opening import open_image

        given: dict[str, Any] = {
            "axes": self.axes,
            "channel": comma_list(self.channel),
            "time": self.time,
            "series": self.series,
            "voxel_size": self._voxel_sizes(),
        }
        return open_image(path, **given | own, storage_options=self.storage_options)

    def _voxel_sizes(self) -> list[Any] | None:
        """Level 0's voxel size, or a list with that of each level."""
        if not self.voxel_size:
            return None
        parts = re.split(r"(?<![eE])\+", self.voxel_size)  # The + of 1e+3 separates nothing.
        sizes = [comma_list(part or None) for part in parts]
        return sizes if len(sizes) > 1 else sizes[0]


AS_STORED = ImageArguments()


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as Typer must see it, with the fields of `ImageArguments` in place of `opening`."""
    own = inspect.signature(command, eval_str=True).parameters
    fields = inspect.signature(ImageArguments, eval_str=True).parameters
    if "opening" not in own:
        return command

    def called(**values: Any) -> None:
        opening = ImageArguments(**{name: values.pop(name) for name in fields})
        command(opening=opening, **values)

    parameters: list[inspect.Parameter] = []
    for name, parameter in own.items():
        parameters += fields.values() if name == "opening" else [parameter]
    called.__name__ = command.__name__
    called.__doc__ = command.__doc__
    called.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return called
