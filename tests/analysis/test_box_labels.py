"""Every way of giving frames and their boxes reads as the same cells, or is refused with its cause."""

import json

import imagecodecs
import numpy as np
import pandas as pd
import pytest
from cells import boxes_of, ellipses, same_rows, write_frames

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.training.ssd.frames import held_out, read_frames

MASKS = [ellipses((48, 64), count, seed) for seed, count in enumerate([6, 0, 5, 7])]


@pytest.fixture
def rows(tmp_path):
    return write_frames(tmp_path, MASKS)


def read(images, labels, level=0, **options):
    frames = read_frames(images, labels, level, None, options).frames
    return np.array([[index, *box] for index, frame in enumerate(frames) for box in frame.boxes.round(3)])


def table(folder, text):
    (folder / "table.csv").write_text(text, encoding="utf-8", newline="")
    return read(folder / "frames", folder / "table.csv")


@pytest.mark.parametrize("labels", ["masks", "masks/*_mask.png", "boxes.csv", "coco.json", "voc"])
def test_formats_agree(tmp_path, rows, labels):
    same_rows(read(tmp_path / "frames", tmp_path / labels), rows)
    same_rows(read(str(tmp_path / "frames/*.png"), tmp_path / labels, 1), rows / [1, 2, 2, 2, 2])


def test_stacks_and_data_frames(rows):
    stack = np.stack(MASKS)
    same_rows(read(stack, stack), rows)
    same_rows(read(stack, (stack > 0).astype(np.uint8), axes="tyx"), rows)
    white = (stack > 0).astype(np.uint8) * 255
    white[tuple(np.argwhere(white)[0])] = 128  # A soft brush leaves grey at the edges.
    same_rows(read(stack, white, axes="tyx"), rows)
    same_rows(read(stack, pd.DataFrame(rows, columns=["t", "y_min", "x_min", "y_max", "x_max"]), axes="tyx"), rows)
    same_rows(read(stack, pd.DataFrame(rows, columns=["z", "top", "left", "bottom", "right"])), rows)
    with pytest.raises(InputError, match="whole planes"):
        read(stack, stack, 1)


def test_frames_of_other_sizes_beside_their_masks(tmp_path):
    masks = [ellipses((40, 70), 5), ellipses((90, 30), 5)]
    for name, mask in zip(("set2", "set10"), masks, strict=True):
        (tmp_path / name).mkdir()
        imagecodecs.imwrite(tmp_path / name / "raw.png", mask.astype(np.uint8))
        imagecodecs.imwrite(tmp_path / name / "ids.png", mask.astype(np.uint8))
    wanted = [[index, *box] for index, mask in enumerate(masks) for box in boxes_of(mask)]
    same_rows(read(tmp_path, str(tmp_path / "*/ids.png")), wanted)
    labels = pd.DataFrame({"frame": ["set10"], "x0": [1], "y0": [60], "x1": [9], "y1": [99]})
    same_rows(read(str(tmp_path / "*/raw.png"), labels), [[1, 60, 1, 90, 9]])
    with pytest.raises(InputError, match=r"could be .*ids\.png or .*raw\.png"):
        read(tmp_path, labels)


@pytest.mark.parametrize(
    "text",
    [
        "frame,x0,y0,x1,y1\ncell10,4,2,14,9.5\n",
        "\ufeffCells of day 3\r\n\r\nFile Name;X Min;Y Min;X Max;Y Max\r\nC:\\a\\CELL10.TIF;4;2;14;9,5\r\n;;;;\r\n",
        "image\tx1\ty1\tx2\ty2\n10\t4\t2\t14\t9.5\n",
        "t,x,y,width,height\n2,4,2,10,7.5\n",
        "frame,X,Y,BX,BY,Width,Height\ncell10.png,9,5,4,2,10,7.5\n",
        "frame,cx,cy,w,h\ncell10,9,5.75,10,7.5\ncell9,,,,\n",
        "frame,bbox-0,bbox-1,bbox-2,bbox-3\ncell10,2,4,9.5,14\n",
        "frame,x0 (px),y0 (px),x1 (px),y1 (px)\ncell10,4,2,14,9.5\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, rows, text):
    same_rows(table(tmp_path, text), [[2, 2, 4, 9.5, 14]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frame,x,y\ncell8,1,2\n", "needs a header row"),
        ("x0,y0,x1,y1\n1,2,8,9\n", "Add a column frame"),
        ("frame,x0,y0,x1,y1\nother,1,2,8,9\n", "'other', but none is among"),
        ("frame,x0,y0,x1,y1\ncell8,1,2,8,9\n,1,2,8,9\n", "line 3 names no frame"),
        ("frame,x0,y0,x1,y1\ncell8,1,two,8,9\n", "line 2: y min is 'two'"),
        ("frame,x0,y0,x1,y1\ncell8,1,nan,8,9\n", "line 2: y min is 'nan'"),
        ("frame,x0,y0,x1,y1\ncell8,2,50,9,60\n", "outside the image"),
        ("frame,x0,y0,x1,y1\ncell8,.1,.2,.3,.4\n", "between 0 and 1"),
        ("frame,x0,y0,x1,y1\n" + "cell8,20,20,8,9\n" * 3, "name them width and height"),
        ("frame,x0,y0,x1,y1,x1\ncell8,1,2,8,9,7\n", "2 columns named x1"),
        ("frame,x0,y0,x1,y1\n0,1,2,8,9\n4,1,2,8,9\n", "counted from 0 to 3"),
    ],
)
def test_what_is_wrong_is_refused(tmp_path, rows, text, message):
    with pytest.raises(InputError, match=message):
        table(tmp_path, text)


def test_degenerate_boxes_and_absent_frames_are_left_out_aloud(tmp_path, rows):
    with pytest.warns(cd.CascadeWarning) as told:
        found = table(tmp_path, "frame,x0,y0,x1,y1\ncell8,-3,2,8,9\ncell8,5,5,5,9\ncell9,9,9,2,2\ncell99,1,2,8,9\n")
    same_rows(found, [[0, 2, 0, 9, 8]])
    assert ["'cell99'" in str(told[0].message), "2 box(es) have no area" in str(told[1].message)] == [True, True]


def test_frames_that_nobody_labelled_are_not_background(tmp_path, rows):
    content = json.loads((tmp_path / "coco.json").read_text())
    content["images"] = content["images"][:2]
    content["annotations"] = [item | {"iscrowd": 1} for item in content["annotations"] if item["image_id"] == 50]
    (tmp_path / "coco.json").write_text(json.dumps(content))
    first, empty = read_frames(tmp_path / "frames", tmp_path / "coco.json", 0, None, {}).frames
    assert first.vague.tolist() == [True] * MASKS[0].max() and not len(empty.boxes)
    (tmp_path / "masks/cell10_mask.png").unlink()
    with pytest.warns(cd.CascadeWarning, match="cell10.png, have no mask"):
        frames = read_frames(tmp_path / "frames", tmp_path / "masks", 0, None, {}).frames
    assert [len(frame.boxes) for frame in frames] == [MASKS[index].max() for index in (0, 1, 3)]


def test_validation_shares_no_pixel_with_training():
    mask = ellipses((200, 64), 30)
    (frame,) = read_frames(mask, mask, 0, None, {}).frames
    for side in (64, 1024):
        train, validation = held_out([frame], 0.25, side)
        assert sum(part.pixels.size for part in train + validation) == mask.size
        assert not any(np.shares_memory(a.pixels, b.pixels) for a in train for b in validation)
        assert 0 < sum((~part.vague).sum() for part in validation) < mask.max() / 2
