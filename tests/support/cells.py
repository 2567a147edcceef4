"""Frames of cells with known boxes, and those boxes in the formats that people keep them in."""

import json

import imagecodecs
import numpy as np
from scipy import ndimage


def ellipses(shape, count, seed=0, radii=(4, 9)):
    """A label image of up to `count` ellipsoids that do not touch."""
    rng, mask = np.random.default_rng(seed), np.zeros(shape, np.uint16)
    grid = np.ogrid[tuple(map(slice, shape))]
    for _ in range(count):
        centre, radius = rng.uniform(0, shape), rng.uniform(*radii, len(shape))
        if not mask[sum(((g - c) / (r + 2)) ** 2 for g, c, r in zip(grid, centre, radius, strict=True)) <= 1].any():
            mask[sum(((g - c) / r) ** 2 for g, c, r in zip(grid, centre, radius, strict=True)) <= 1] = mask.max() + 1
    return mask


def boxes_of(mask):
    """Rows of the lower and the half-open upper corner of each value."""
    found = [[s.start for s in box] + [s.stop for s in box] for box in ndimage.find_objects(mask) if box]
    return np.reshape(found, (-1, 2 * mask.ndim)).astype(int)


def value_boxes(block):
    """A detector with a box for each value of a label image, and a score that follows from the value."""
    values = np.unique(block[block > 0])
    return np.c_[boxes_of(block), 0.6 + values % 7 / 20]


def corners(result):
    return result.objects[[f"{axis}_{end}" for end in ("min", "max") for axis in result.axes]].to_numpy()


def same_rows(found, wanted):
    assert sorted(map(tuple, np.asarray(found).tolist())) == sorted(map(tuple, np.asarray(wanted).tolist()))


def write_frames(folder, masks):
    """Write frames/, masks/, boxes.csv, coco.json and voc/. Gives rows of frame, y0, x0, y1, x1."""
    for name in ("frames", "masks", "voc"):
        (folder / name).mkdir(parents=True)
    rows = []
    for index, mask in enumerate(masks):
        noise = np.random.default_rng(index).normal(60, 5, mask.shape)
        imagecodecs.imwrite(folder / f"frames/cell{index + 8}.png", (noise + 120 * (mask > 0)).astype(np.uint8))
        imagecodecs.imwrite(folder / f"masks/cell{index + 8}_mask.png", mask)
        rows += [[index, *box] for box in boxes_of(mask).tolist()]
        objects = "".join(
            f"<object><name>cell</name><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
            f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
            for y0, x0, y1, x1 in boxes_of(mask)
        )
        (folder / f"voc/cell{index + 8}.xml").write_text(f"<annotation>{objects}</annotation>")
    lines = [f"cell{t + 8}.png,{x0},{y0},{x1},{y1}\n" for t, y0, x0, y1, x1 in rows]
    (folder / "boxes.csv").write_text("".join(["file,x0,y0,x1,y1\n", *lines]))
    images = [{"id": 50 - index, "file_name": f"train/cell{index + 8}.png"} for index in range(len(masks))]
    annotations = [{"image_id": 50 - t, "bbox": [x0, y0, x1 - x0, y1 - y0]} for t, y0, x0, y1, x1 in rows]
    (folder / "coco.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return np.array(rows)
