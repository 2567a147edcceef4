"""Tables of points as people save them."""

import numpy as np
import pandas as pd
import pytest

from cascade_dask.analysis.evaluation.points import read_points
from cascade_dask.errors import InputError

POINTS = [[1, 20.5, 30], [4, 5, 1234]]
MARKERS = "".join(
    f"<Marker><MarkerX>{x}</MarkerX><MarkerY>{y}</MarkerY><MarkerZ>{z}</MarkerZ></Marker>" for z, y, x in POINTS
)


def read(tmp_path, text, name="points.csv", axes="zyx", shape=(9, 40, 2000)):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_points(tmp_path / name, tuple(axes), shape).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "z,y,x\n1,20.5,30\n4,5,1234",
        "\ufeffX , Y , Z\r\n30 , 20.5 , 1\r\n\r\n,,\r\n1234,5,4\r\n",
        "sep=;\nz;y;x;note\n1;20,5;30;a, b\n4;5;1234;\n",
        'Cells x y z\n\n"Z (px)"\t"Y (px)"\t"X (px)"\n1\t20.5\t30\n# checked\n4\t5\t1.234e3\n',
        "file,z,y,x\nplane-1.tif,1,20.5,30\nplane-4.tif,4,5,1234",
        "  z    y     x\n  1 20.5    30\n  4    5  1234\n",
        "index,axis-0,axis-1,axis-2\n0,1,20.5,30\nindex,axis-0,axis-1,axis-2\n1,4,5,1234\n",
        'Mouse 12, 2024\nz,y,x,z_um,x_min,note\n1,20.5,30,5,0,"two\nlines"\n4,5,1234,20,0,\n',
        "z,y,x,Größe\r1,20.5,30,1\r4,5,1234,2\r".encode("cp1252"),
    ],
)
def test_every_spelling_reads_the_same(tmp_path, text):
    assert read(tmp_path, text) == POINTS


def test_other_formats(tmp_path):
    table = pd.DataFrame(POINTS, columns=["centroid-0", "centroid-1", "centroid-2"])
    assert read_points(table, tuple("zyx"), (9, 40, 2000)).tolist() == POINTS
    with pytest.raises(InputError, match="line 3: axis-2 is ''"):
        read_points(table.replace(1234, np.nan), tuple("zyx"), (9, 40, 2000))
    assert read(tmp_path, table.to_parquet(), "points.parquet") == POINTS
    assert read(tmp_path, f"<CellCounter_Marker_File>{MARKERS}</CellCounter_Marker_File>", "cells.xml") == POINTS
    assert read(tmp_path, "x,y,z\n3,2,1\n", axes="yx", shape=(9, 9)) == [[2, 3]]
    assert read(tmp_path, "x,y\n3,2\n", shape=(1, 9, 9)) == [[0, 2, 3]]
    assert np.shape(read(tmp_path, "z,y,x\n")) == (0,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,20,30\n", "needs a header row that names the columns z, y, x"),
        ("X,Y,Slice\n1,2,3\n", "names the columns z, y, x"),
        ("z (um),y (um),x (um)\n1,2,3\n", "level-0 voxels"),
        ("z,y,x\n1,2,3\n".encode("utf-16"), "UTF-8"),
        ("z;y;x\n1;2;1,234\n", "line 2: the comma in '1,234' could mark decimals or thousands"),
        ("z;y;x\n1;2,5;1.234\n", "could mark decimals or thousands"),
        ("z,y,x\n1,2,5,3\n", "line 2 has 4 cells"),
        ("id,z,y,x\n1,1,2,3\nTotal,1,2,3\n", "line 3 starts with 'Total'"),
        ("z,y,x\n#N/A,2,3\n", "line 2 starts with '#N/A'"),
        ("z,y,x\n1,,3\n", "line 2: y is ''"),
        ("z,y,x\n1,nan,3\n", "line 2: y is 'nan'"),
        ("z,y,x\n1,2,3\n1,400,3\n", "1 of the 2 points .* outside the image, z=0:9,y=0:40,x=0:2000"),
        ("z,y,x,X\n1,2,3,4\n", "Keep one for each axis"),
        ("image,z,y,x\na,1,2,3\nb,1,5,6\n", "several images, such as 'a' and 'b'"),
        ("image,z,y,x\na,1.2,2,3\nb,0.9,5,6\n", "several images, such as 'a' and 'b'"),
        ("t,z,y,x\n0,1,2,3\n1,1,2,3\n", "differ in t"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(("image", "points"), [("placeholder.tif", [[5, 2, 3]]), ("a.tif", [[0, 2, 3], [4, 2, 3]])])
def test_cellfinder_rejects_type_1_and_imagej_counts_slices_from_1(tmp_path, image, points):
    marker = "<Marker><MarkerX>3</MarkerX><MarkerY>2</MarkerY><MarkerZ>{}</MarkerZ></Marker>"
    types = "".join(f"<Marker_Type><Type>{n}</Type>{marker.format(z)}</Marker_Type>" for n, z in ((1, 1), (2, 5)))
    about = f"<Image_Properties><Image_Filename>{image}</Image_Filename></Image_Properties>"
    text = f"<CellCounter_Marker_File>{about}<Marker_Data>{types}</Marker_Data></CellCounter_Marker_File>"
    assert read(tmp_path, text, "cells.xml") == points
