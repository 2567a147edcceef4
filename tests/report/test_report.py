"""report.html in a real browser, what it may cost, and notebooks."""

import base64
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, pyramid, serve, write_ome
from kinds import KINDS, spots
from PIL import Image
from scenes import planted

import cascade_dask as cd
from cascade_dask.detectors import Intensity, Mask
from cascade_dask.errors import InputError
from cascade_dask.report import gallery, page
from cascade_dask.report.histogram import histogram
from cascade_dask.results import table_sample
from cascade_dask.results.drawing import scene

pytestmark = pytest.mark.filterwarnings("error::cascade_dask.CascadeWarning")
STAGES = [cd.Stage(Intensity(), 1, 1000), cd.Stage(Intensity(), 0, 1000, block=16)]


@pytest.fixture(scope="module")
def show(browser):
    """Opens a result's report offline. It must ask for nothing else, and cause no error."""
    tab, problems = browser.new_page(viewport={"width": 1150, "height": 1000}, offline=True), []
    tab.on("console", lambda message: problems.append(message.text))
    tab.on("request", lambda asked: asked.url.startswith(("data:", "file:")) or problems.append(asked.url))

    def show(result):
        tab.goto(Path(result.path, "report.html").as_uri())
        assert not problems
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return tab

    return show


def attributes(tab, selector, *names):
    return tab.eval_on_selector_all(selector, "(all, n) => all.map(e => n.map(a => e.getAttribute(a)))", list(names))


def pixels(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def text_of(result):
    return Path(result.path, "report.html").read_text("utf-8")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_run_has_a_page_and_a_plot(of_kind, show, kind):
    case, result = of_kind(kind)
    tab, count = show(result), int(case.truth.max())
    assert tab.inner_text("h1").startswith(f"{count} object")
    assert not re.search(r"\b(nan|inf|None)\b", tab.inner_text("body"))
    marked = len(np.unique(case.truth[1])) - 1 if kind == "time" else count
    panels = 1 + (result.axes == ("z", "y", "x"))
    assert tab.locator(".panel .backdrop").count() == panels
    assert tab.locator(".panel .objects circle").count() == marked * panels
    assert tab.locator("#objects .object image").count() == min(count, 24)
    assert tab.locator(".plots svg").count() == 2 * bool(count)
    axes = result.plot().axes
    assert [len(ax.collections[-2].get_offsets()) for ax in axes] == [marked] * panels


@pytest.mark.parametrize("kind", ["2d", "3d", "offset", "coarse"])
def test_marks_and_blocks_lie_over_the_image(of_kind, show, kind):
    from scipy import ndimage

    case, result = of_kind(kind)
    tab, shape = show(result), case.truth.shape
    centres = np.add(ndimage.center_of_mass(case.truth > 0, case.truth, range(1, case.truth.max() + 1)), 0.5)
    examined = result.reasons[-1].compute() == 1
    for panel, axis in zip(tab.locator(".panel").all(), (-2, -3), strict=False):
        _, _, width, height = map(float, panel.get_attribute("viewBox").split())
        marks = panel.evaluate(
            "p => [...p.querySelectorAll('circle')].map(c => [+c.textContent.slice(7), c.cx.baseVal.value, "
            "c.cy.baseVal.value])"
        )
        wanted = centres[:, [-1, axis]] / (shape[-1], shape[axis]) * (width, height)
        np.testing.assert_allclose(np.array(sorted(marks))[:, 1:], wanted, atol=0.2)
        flat = examined.any(axis=-5 - axis) if examined.ndim == 3 else examined
        block = np.multiply(result.summary["stages"][-1]["block"], 1 + (kind == "coarse"))
        steps = block[[-1, axis]] / (shape[-1], shape[axis]) * (width, height)
        corners = (np.argwhere(np.ones_like(flat))[:, ::-1] * steps + 1).tolist()
        filled = "(p, all) => all.map(([x, y]) => p.querySelector('.flagged').isPointInFill(new DOMPoint(x, y)))"
        assert panel.evaluate(filled, corners) == flat.ravel().tolist()


def test_the_screen_shows_bright_pixels_inside_each_ring(run, show):
    image = np.full((200, 300), 100, np.uint16)
    for y, x in [(20, 250), (150, 40), (170, 200)]:
        image[y : y + 6, x : x + 6] = 2000
    tab = show(run(STAGES, pyramid(image, [2])))
    screen = np.asarray(Image.open(io.BytesIO(tab.screenshot())))
    rings = [circle.bounding_box() for circle in tab.locator(".panel circle").all()]
    assert len(rings) == 3
    for ring in rings:
        y, x = round(ring["y"] + ring["height"] / 2), round(ring["x"] + ring["width"] / 2)
        assert screen[y, x, :3].min() > 200 and screen[y + 20, x, :3].max() < 130


def test_a_large_object_is_outlined_in_the_overview(run, show):
    image = np.zeros((120, 160), np.uint16)
    image[20:100, 40:120] = 2000
    ((url,),) = attributes(show(run(STAGES[:1], pyramid(image, [2]))), ".panel .rim", "href")
    wanted = image[::2, ::2] > 0
    wanted[11:49, 21:59] = False
    np.testing.assert_array_equal(pixels(url)[..., 3] > 0, wanted)


def test_the_gallery_holds_the_extremes_with_their_own_pixels(of_kind, show):
    case, result = of_kind("3d")
    tab, table = show(result), result.objects
    ids = [int(number) for (number,) in attributes(tab, "#objects .object", "data-id")]
    assert ids[:8] == table.nlargest(8, "score")["id"].tolist()
    assert ids[8:16] == table.nsmallest(8, "score")["id"].tolist()
    assert len(set(ids)) == 24
    pictures, outlines = attributes(tab, "#objects image", "href"), attributes(tab, "#objects .edge", "d")
    for number, (url,), (path,) in zip(ids, pictures, outlines, strict=True):
        # Crossing a vertical edge leads into the object or out of it.
        picture = pixels(url)
        crossings = np.zeros(np.add(picture.shape[:2], 1), int)
        for x, top, bottom in re.findall(r"M(\d+) (\d+)V(\d+)", path):
            crossings[int(top) : int(bottom), int(x)] = 1
        inside = crossings.cumsum(axis=1)[:-1, :-1] % 2 == 1
        assert inside.sum() == (case.truth[int(table["z"][number - 1] + 0.5)] == number).sum()
        assert picture[inside][:, 0].min() > 128 and picture[inside][:, 3].all()


def test_the_audit_shows_what_the_gate_missed(run, show):
    fine = np.full((64, 64), 100, np.uint16)
    fine[4:8, 4:8] = 2000
    levels = pyramid(fine.copy(), [2])
    levels[0][40:46, 52:58] = 1500
    tab = show(run(cd.Cascade(STAGES, audit=100), levels))
    assert "1 missed object" in tab.inner_text("#audit")
    ((url,),) = attributes(tab, "#audit image", "href")
    ((x, y, width, height),) = np.array(attributes(tab, "#audit .edge", "x", "y", "width", "height"), int)
    bright = pixels(url)[..., 0] > 100
    assert bright.sum() == bright[y : y + height, x : x + width].sum() == 36 == width * height
    assert tab.locator(".panel .missed path").count() == 1


def test_names_stay_text_and_credentials_stay_out(run, show, tmp_path):
    name = "<img src=x onerror=alert(1)>{{7*7}}&.zarr"
    path = write_ome(tmp_path / name, pyramid(spots((64, 64)), [2]))
    detector = cd.detectors.Function(lambda block, **_: block, {"note": "</pre><script>", "token": "hunter2"})
    result = run([cd.Stage(detector, 0, 1000, halo=0)], path, tmp_path / "<b>out")
    tab = show(result)
    assert tab.inner_text("h1").endswith(name) and "</pre><script>" in tab.text_content("pre")
    assert tab.locator("img, script").count() == 0 and "hunter2" not in text_of(result)
    tab.set_content(result._repr_html_() + cd.open_image(path)._repr_html_())
    assert tab.locator("img").count() == 0 and "<b>out" in tab.inner_text("body")


@pytest.mark.parametrize("gate", ["coarse", "mask", "channel"])
def test_a_runs_report_reads_no_chunk_that_the_run_did_not(run, tmp_path, monkeypatch, gate):
    image = np.full((2, 96, 96), 5, np.uint16)
    image[:, 17:22, 26:31] = image[:, 66:70, 65:68] = 2000
    write_ome(tmp_path / "a.zarr", pyramid(image, [(1, 2, 2)]), (1, 16, 16), axes="cyx")
    first = {
        "coarse": cd.Stage(Intensity(), 1, 1000, margin=0, channel=0),
        "mask": cd.Stage(Mask(image[0] > 1000), 0, margin=0, channel=0),
        "channel": cd.Stage(Intensity(), 0, 1000, margin=0, channel=1),
    }[gate]
    cascade = cd.Cascade([first, cd.Stage(Intensity(), 0, 1000, block=16, channel=0)], audit=0)
    with serve(tmp_path) as (url, asked):
        result = run(cascade, f"{url}/a.zarr")
        reach = set() if gate == "coarse" else {"0/0/0"}  # A run first tries one voxel of the first stage's level.
        assert {path.split("/c/")[1] for path in asked if "/0/c/0/" in path} == {"0/1/1", "0/4/4"} | reach
        pictures = [pixels(url) for url in re.findall(r'href="(data:image[^"]+)', text_of(result))]
        assert len(pictures) == 3 and not pictures[1][..., 3].all()
        cd.write_report(result.path)
        assert pixels(re.findall(r'href="(data:image[^"]+)', text_of(result))[1])[..., 3].all()


def test_an_image_past_the_budget_is_left_out_or_cut_to_a_slab(run, tmp_path, monkeypatch):
    monkeypatch.setattr(scene, "RUN_BYTES", 2 * 16 * 64 * 64)
    stage = [cd.Stage(Intensity(), 0, 1000)]
    assert "z = 16 to 32 only" in text_of(run(stage, write_ome(tmp_path / "a", [spots((48, 64, 64))])))
    result = run(stage, write_ome(tmp_path / "b", [spots((300, 300))]))
    assert "no stored level is small enough" in text_of(result)
    assert "Level 0" in Path(cd.write_report(result)).read_text("utf-8")


def test_the_page_stays_small_for_a_petavoxel_and_for_many_objects(run, show, tmp_path, monkeypatch):
    planted(tmp_path / "huge.zarr", count=3)
    result = run([cd.Stage(Intensity(), level) for level in (2, 1, 0)], tmp_path / "huge.zarr")
    last, audit = result.summary["stages"][-1], result.summary["audit"]
    assert f"{last['blocks_total'] - last['blocks_run'] - audit['blocks']:,}" in show(result).inner_text(".legend")
    assert len(text_of(result)) < 200_000
    monkeypatch.setattr(table_sample, "SAMPLE_ROWS", 10_000)
    image = np.zeros((600, 600), np.uint16)
    image[::2, ::2] = np.random.default_rng(0).permutation(90_000).reshape(300, 300) // 2 + 1
    result = run([cd.Stage(Intensity())], image)
    tab = show(result)
    assert "A random 8,000 of the objects" in tab.inner_text("#overview") and len(text_of(result)) < 700_000
    best = [int(number) for (number,) in attributes(tab, "#objects .object", "data-id")[:8]]
    assert set(best) == set(result.objects.nlargest(8, "score")["id"])


def test_a_long_table_is_read_in_part_and_the_page_says_so(run, deep_tree, monkeypatch):
    monkeypatch.setattr(table_sample, "MOST_PARTS", 2)
    result = run([cd.Stage(Intensity(), 0, 1000)], spots((160, 160), share=0.1))
    assert len(list(Path(result.path, "objects.parquet").iterdir())) > 2
    assert "evenly spaced parts of the table" in text_of(result)
    assert f"Objects<b>{result.summary['objects']}</b>" in text_of(result)


def test_a_table_that_is_read_in_part_gives_no_count_for_one_time_point(run, deep_tree, monkeypatch):
    monkeypatch.setattr(table_sample, "MOST_PARTS", 1)
    image = np.zeros((2, 20, 20), np.uint8)
    image[:, ::2, ::2] = 1
    page = text_of(run([cd.Stage(Intensity())], cd.open_image(image, axes="tyx"), workers=0, client=None))
    assert "200 objects" in page and "Objects<b>-</b>" in page and "All of them" not in page


def test_histograms_count_every_value_once():
    for values in (np.array([7]), np.arange(1, 9).repeat(3), np.geomspace(1, 1e9, 500).astype(int)):
        plot = histogram("size", values, 0.5)
        assert round(sum(height for _, _, height in plot.bars) * plot.peak) == len(values)
        assert plot.ticks and all(0 <= place <= 1 for place, _ in plot.ticks)


@pytest.mark.parametrize("broken", ["pictures", "everything"])
def test_a_failure_to_draw_never_costs_the_result(run, monkeypatch, broken):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(*((gallery.Gallery, "_read_pixels") if broken == "pictures" else (page, "run_page")), fail)
    with pytest.warns(cd.CascadeWarning, match="no room.*The result is complete"):
        result = run(STAGES, pyramid(spots((64, 64)), [2]))
    assert len(cd.open_result(result.path).objects) > 0
    assert Path(result.path, "report.html").exists() == (broken == "pictures")
    assert broken == "everything" or "no room" in text_of(result)


def test_the_summary_is_the_newest_file_and_overwrite_replaces_the_page(run, tmp_path):
    levels, out = pyramid(spots((64, 64)), [2]), tmp_path / "out"
    run(STAGES, levels, out)
    times = {path.name: path.stat().st_mtime_ns for path in out.rglob("*") if path.is_file()}
    assert times["summary.json"] == max(times.values())
    stopped = run(STAGES, levels, out, overwrite=True, until=0)
    assert not (out / "report.html").exists()
    legend = [entry.get_text() for entry in stopped.plot().legends[0].get_texts()]
    assert legend[0] == f"blocks flagged: {stopped.stop['blocks_flagged']}" and "unfinished" in stopped._repr_html_()
    with pytest.raises(InputError, match="unfinished"):
        cd.write_report(stopped)


def test_the_command_finds_the_image_as_the_run_opened_it(run, tmp_path):
    import tifffile

    tifffile.imwrite(tmp_path / "a.tif", np.stack([np.zeros((64, 64), np.uint16), spots((64, 64))]), metadata=None)
    result = run([cd.Stage(Intensity(), 0, 1000)], cd.open_image(tmp_path / "a.tif", axes="cyx", channel=1))
    pictures = re.findall(r'href="data:image[^"]+', text_of(result))
    Path(result.path, "report.html").unlink()
    done = cli("report", result.path, "--json")
    assert json.loads(done.stdout) == {"path": f"{result.path}/report.html"}
    assert pictures and re.findall(r'href="data:image[^"]+', text_of(result)) == pictures
    shutil.move(tmp_path / "a.tif", tmp_path / "b.tif")
    for image, why in [(None, "cannot be opened.*--image"), (np.zeros((2, 9, 9)), "but the run's image was yx")]:
        with pytest.raises(InputError, match=why):
            cd.write_report(result.path, image=image)
    assert pictures[0] in Path(cd.write_report(result.path, tmp_path / "1.html", image=tmp_path / "b.tif")).read_text(
        "utf-8"
    )
    assert pictures[0] not in Path(cd.write_report(result.path, tmp_path / "2.html", image=False)).read_text("utf-8")
    with pytest.raises(InputError, match="exists"):
        cd.write_report(result, tmp_path / "2.html")
    with pytest.raises(InputError, match="time is 1, but the image has the axes y, x"):
        result.plot(False, time=1)


def test_a_report_loads_no_heavy_library(of_kind, tmp_path):
    code = "import sys, cascade_dask as cd; cd.write_report(*sys.argv[1:]); print(*sys.modules)"
    args = [sys.executable, "-c", code, of_kind("2d")[1].path, tmp_path / "a.html"]
    loaded = subprocess.run(args, capture_output=True, text=True, check=True).stdout.split()
    assert "jinja2" in loaded and not {"pandas", "matplotlib", "torch", "numba"} & set(loaded)


def test_notebooks_show_short_tables(of_kind, client, tmp_path):
    from IPython.core.formatters import DisplayFormatter

    def shown(value, kind="text/html"):
        return DisplayFormatter().format(value)[0][kind]

    case, result = of_kind("3d")
    assert "<td>1</td><td>10×24×32</td><td>2×2×2</td><td>4×1×1</td>" in shown(cd.open_image(case.image))
    assert "<td>1</td><td>intensity</td><td>0</td><td>20×48×64</td>" in shown(cd.plan(cd.Cascade(STAGES), case.image))
    assert f"{case.truth.max()} objects" in shown(result)
    cohort = cd.run_cohort(cd.Cascade(STAGES), {"one": case.image}, tmp_path / "all", client=client, progress=False)
    assert f"<td>one</td><td>finished</td><td>{case.truth.max()}</td>" in shown(cohort)
    assert (tmp_path / "all/images/one/report.html").exists()
    assert Image.open(io.BytesIO(result.plot()._repr_png_())).width > 800
    case, result = of_kind("time")
    marks = result.plot(time=2).axes[0].collections[-2].get_offsets()
    assert len(marks) == len(np.unique(case.truth[2])) - 1


def test_a_cohorts_page_leads_to_each_images(show, client, tmp_path):
    np.save(tmp_path / "a.npy", np.eye(40, dtype=np.uint16) * 2000)
    images = {"Zoë #1": tmp_path / "a.npy", "lost": tmp_path / "<b>.tif"}
    cohort = cd.run_cohort(cd.Cascade(STAGES[1:]), images, tmp_path / "out", client=client, progress=False)
    for again in (False, True):
        if again:
            (tmp_path / "out/report.html").unlink()
            assert cli("report", tmp_path / "out").returncode == 0
        tab = show(cohort)
        assert tab.title() == "1 object in 1 image"
        assert "<b>.tif" in tab.inner_text("#images")
        tab.click("#images a")
        assert tab.inner_text("h1") == "1 object in a.npy"


def test_the_blocks_can_be_hidden_and_alpha_is_no_stain(run, show):
    picture = np.full((40, 40, 4), (200, 100, 150, 255), np.uint8)
    tab = show(run([cd.Stage(lambda block: block[0] > 250)], cd.open_image(picture, axes="yxc")))
    assert pixels(attributes(tab, "image.backdrop", "href")[0][0])[0, 0].tolist() == [200, 100, 150]
    assert tab.is_visible(".squares")
    tab.uncheck("#blocks")
    assert not tab.is_visible(".squares")


def close_ups(result):
    """The picture of each object's close-up, by its id."""
    figures = re.findall(r'<figure class="object" data-id="(\d+)">.*?href="(data:image[^"]+)', text_of(result), re.S)
    return {int(number): pixels(url) for number, url in figures}


def test_a_dim_object_is_visible_beside_a_bright_one(run):
    image = np.full((60, 60), 100, np.uint16)
    image[10:16, 10:16], image[10:16, 19:23], image[40:46, 40:46] = 300, 60_000, 500
    result = run([cd.Stage(Intensity(), 0, 200)], image)
    pictures = close_ups(result)
    assert [picture[12, 12, 0] > 200 for picture in pictures.values()] == [True] * 3
    assert [picture[-1, 0, 0] for picture in pictures.values()] == [0] * 3
    assert "shown 299× brighter" in text_of(result)


def test_every_object_is_shown_before_the_surroundings_of_any(run, tmp_path, monkeypatch):
    monkeypatch.setattr(scene, "RUN_BYTES", 2 * 32 * 32)
    image = np.full((160, 160), 5, np.uint16)
    image[29:150:32, 29:100:32] = 2000
    pictures = close_ups(run([cd.Stage(Intensity(), 0, 1000)], write_ome(tmp_path / "a.zarr", [image], 32)))
    assert [picture[12, 12, 3] for picture in pictures.values()] == [255] * 12


def test_close_ups_at_a_level_between_two_stored_ones(run):
    image = np.zeros((128, 128), np.uint16)
    image[80:92, 40:52] = 2000
    result = run([cd.Stage(Intensity(), "0.5 um", 1000)], [image, image[::4, ::4]], voxel_size=0.25)
    assert np.argwhere(close_ups(result)[1][..., 0]).tolist() == [[y, x] for y in range(9, 15) for x in range(9, 15)]
    assert "9 µm²" in text_of(result)
