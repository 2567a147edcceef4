"""The formats that images are read from.

`protocol` says what a format is, `built_in` lists ours, and `registry` picks the one for a path. Each reader turns
its format's metadata into a `StoredImage`, and leaves the decoding of voxels to a library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cascade_dask.image.formats.assemble import on_disk
    from cascade_dask.image.opening import open_image, open_marked

__all__ = ["on_disk", "open_image", "open_marked"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(
            import_module(f"{__name__}.assemble" if name == "on_disk" else "cascade_dask.image.opening"), name
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
