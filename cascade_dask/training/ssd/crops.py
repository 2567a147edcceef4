"""The random crops that the network learns from."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cascade_dask.detectors.ssd.network import shrunk
from cascade_dask.image import Array
from cascade_dask.training.examples import mean_and_std
from cascade_dask.training.ssd.frames import LEAST_SEEN, Frame

# The largest factors by which a crop is changed, either way.
_ZOOM = 1.3
_STRETCH = 1.15
_CONTRAST = 1.5
_SLACK_PX = 3
"""A cell's points this far outside a crop still count, so that its box reaches the edge."""


@dataclass(frozen=True)
class Crop:
    """A normalised square of `pixels`, with shape (channels, side, side), and the `boxes` of its cells.

    `vague` boxes are neither taught nor held against the network, such as those of cells that lie mostly outside.
    """

    pixels: Tensor
    boxes: Tensor
    vague: Tensor


class Crops:
    """Crops that are flipped, turned, zoomed and changed in contrast. They depend only on the generator given."""

    def __init__(self, frames: list[Frame], side: int, shrink: int) -> None:
        self.frames = [_shrunk(frame, shrink) for frame in frames]
        self.side = side
        self.mean, self.std = mean_and_std([frame.pixels for frame in frames])
        areas = np.array([frame.pixels[0].size for frame in frames], float)
        cells = np.array([len(frame.points) for frame in frames], float)
        self.odds_by_area = areas / areas.sum()
        self.odds_by_cells = cells / cells.sum()
        steps = torch.arange(side) + 0.5 - side / 2
        self.offsets = torch.cartesian_prod(steps, steps)

    def draw(self, rng: np.random.Generator) -> Crop:
        """A random crop. Half of them hold a cell, however rare cells are."""
        on_cell = bool(rng.integers(2))
        frame = self.frames[rng.choice(len(self.frames), p=self.odds_by_cells if on_cell else self.odds_by_area)]
        shape = np.array(frame.pixels.shape[1:])
        half = self.side / 2
        centre = rng.uniform(0, shape)
        if on_cell:
            centre = frame.points[rng.integers(len(frame.points))].mean(0) + rng.uniform(-half, half, 2) * 0.7
        # A crop may pass the frame's edge, but mostly lies inside.
        inset = np.minimum(0.75 * half, shape / 2)
        centre = np.clip(centre, inset, shape - inset)
        # A box turned by other than a right angle is no longer the box of its cell; an outline is still its outline.
        angle = rng.uniform(0, 2 * math.pi) if frame.outlined and rng.random() < 0.75 else rng.integers(4) * math.pi / 2
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        to_frame = turn * rng.choice([-1, 1], 2) * _ZOOM ** rng.uniform(-1, 1) * _STRETCH ** rng.uniform(-1, 1, 2)
        pixels = self._sample(frame, centre, to_frame) * _CONTRAST ** rng.uniform(-1, 1) + rng.uniform(-0.5, 0.5)
        points = (frame.points - centre) @ np.linalg.inv(to_frame).T + half
        boxes, seen = self._boxes(points)
        taught = (seen >= LEAST_SEEN) & ~frame.vague
        vague = ~taught & (seen > 0)
        return Crop(pixels, torch.tensor(boxes[taught]).float(), torch.tensor(boxes[vague]).float())

    def _sample(self, frame: Frame, centre: Array, to_frame: Array) -> Tensor:
        """The normalised pixels around `centre`. The matrix `to_frame` maps offsets in the crop to the frame."""
        reach = np.abs(to_frame).sum(1) * self.side / 2 + 2
        lo = np.maximum(centre - reach, 0).astype(int)
        part = frame.pixels[:, *map(slice, lo, (centre + reach).astype(int))]
        part = ((part - self.mean[:, None, None]) / self.std[:, None, None]).astype(np.float32)
        places = self.offsets @ torch.tensor(to_frame.T).float() + torch.tensor(centre - lo).float()
        grid = (2 * places / torch.tensor(part.shape[1:]) - 1).flip(1).view(1, self.side, self.side, 2)
        return functional.grid_sample(torch.from_numpy(part)[None], grid, align_corners=False)[0]

    def _boxes(self, points: Array) -> tuple[Array, Array]:
        """The box of the part of each cell that is in the crop, and that part's share."""
        near = ((points > -_SLACK_PX) & (points < self.side + _SLACK_PX)).all(2, keepdims=True)
        lo = np.clip(np.where(near, points, np.inf).min(1), 0, self.side)
        hi = np.clip(np.where(near, points, -np.inf).max(1), 0, self.side)
        has_area = (hi - lo > 0.5).all(1)
        return np.c_[lo, hi], np.where(has_area, near.mean((1, 2)), 0)


def _shrunk(frame: Frame, by: int) -> Frame:
    if by == 1:
        return frame
    pixels = shrunk(torch.from_numpy(frame.pixels.astype(np.float32)), by)
    return replace(frame, pixels=pixels.numpy(), points=frame.points / by)
