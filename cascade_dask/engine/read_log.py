"""What a run has read of its image, with checksums. Its result depends on no other voxel."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.geometry import Box
from cascade_dask.image import Array
from cascade_dask.image.checksums import Read


class Voxels(NamedTuple):
    """Which of an image's voxels a box refers to. The first three fields are the arguments of `Image.source`."""

    level: int
    downsample: str
    step: tuple[float, ...] | None
    channels: tuple[int, ...]


@dataclass(frozen=True)
class ReadLog:
    """For each kind of voxels, rows with the fields `lo`, `hi` and `checksum`."""

    rows: Mapping[Voxels, Array]

    @classmethod
    def of(cls, stage: ResolvedStage, reads: Iterable[Read]) -> ReadLog:
        rows = defaultdict(list)
        for read in reads:
            voxels = Voxels(stage.level_index, stage.downsample, stage.step, read.channels)
            rows[voxels].append((read.box.lo, read.box.hi, read.checksum))
        corner = (np.int64, (len(stage.level.shape),))
        fields = np.dtype([("lo", corner), ("hi", corner), ("checksum", np.uint64)])
        return cls({voxels: np.array(found, fields) for voxels, found in rows.items()})

    @classmethod
    def join(cls, logs: Iterable[ReadLog]) -> ReadLog:
        parts = defaultdict(list)
        for log in logs:
            for voxels, rows in log.rows.items():
                parts[voxels].append(rows)
        return cls({voxels: np.concatenate(found) for voxels, found in parts.items()})

    def __len__(self) -> int:
        return sum(map(len, self.rows.values()))

    def __iter__(self) -> Iterator[tuple[Voxels, Box, int]]:
        for voxels, rows in self.rows.items():
            for row in rows:
                yield voxels, Box.between(row["lo"], row["hi"]), int(row["checksum"])

    def arrays(self) -> dict[str, Array]:
        """The log as arrays of a file."""
        arrays = {f"reads_{number}": rows for number, rows in enumerate(self.rows.values())}
        return arrays | {"reads": np.array(json.dumps(list(self.rows)).encode())}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> ReadLog:
        rows = {}
        for number, (level, downsample, step, channels) in enumerate(json.loads(arrays["reads"].item())):
            voxels = Voxels(level, downsample, step and tuple(step), tuple(channels))
            rows[voxels] = arrays[f"reads_{number}"]
        return cls(rows)
