"""The order of axes in a precomputed volume's own indices."""

from cascade_dask.geometry import Shape


def to_xyz(czyx: Shape) -> Shape:
    """An index or a shape in the format's order, without the channel."""
    _, z, y, x = czyx
    return x, y, z
