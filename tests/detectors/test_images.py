"""Image files as people save them, in Python and on the command line."""

import io
import struct
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from pictures import SPECIES, bark, card, desk, leaf
from PIL import Image
from typer.testing import CliRunner

import consilience as cs
from consilience.cli import app
from consilience.commands.pictures import Sketches
from consilience.detectors import ImageError, LeafReader
from consilience.detectors.images import read_image
from consilience.detectors.leaves import reader as leaf_reader

COLOUR = card()
GREY = np.asarray(Image.fromarray(COLOUR).convert("L"))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("häälö 葉.png", COLOUR, COLOUR),
        ("grey.bmp", GREY, GREY[..., None]),
        ("deep.png", GREY.astype(np.uint16) * 257, GREY[..., None]),
        ("twelve bits.tif", GREY.astype(np.uint16) * 16, GREY[..., None]),
        ("opaque.png", np.dstack([COLOUR, np.full_like(GREY, 255)]), COLOUR),
        (
            "clear.png",
            np.dstack([COLOUR, 255 * (GREY < 160).astype(np.uint8)]),
            np.where(GREY[..., None] < 160, COLOUR, 255),
        ),
    ],
)
def test_every_depth_reads_alike(name, image, expected):
    Image.fromarray(image).save(name)
    for given in (name, image):
        assert np.abs(read_image(given).astype(int) - expected).max() <= 1


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(COLOUR)).save("side.jpg", exif=exif, quality=95)
    assert np.abs(read_image("side.jpg").astype(int) - COLOUR).mean() < 2


@pytest.mark.parametrize("mode", ["L", "I;16", "RGB", "RGBA", "CMYK", "P"])
def test_an_uncompressed_tiff_is_turned_upright(mode):
    upright = Image.fromarray(GREY.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(COLOUR).convert(mode)
    upright.rotate(90, expand=True).save("side.tif", tiffinfo={274: 6})
    with Image.open("side.tif") as opened:
        for given in ("side.tif", opened):
            np.testing.assert_array_equal(read_image(given), read_image(upright))


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
@pytest.mark.parametrize("step", [16, 257])
@pytest.mark.parametrize("alpha", [False, True])
def test_twelve_bits_of_colour_in_sixteen_read_like_eight(name, step, alpha):
    deep = COLOUR[..., ::-1].astype(np.uint16) * step
    cv2.imwrite(name, np.dstack([deep, np.full(GREY.shape, 65535, np.uint16)]) if alpha else deep)
    assert np.abs(read_image(name).astype(int) - COLOUR).max() <= 1


@pytest.mark.parametrize("side", [9000, 11_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    Image.fromarray(GREY).save("huge.png")
    data = bytearray(Path("huge.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("huge.png").write_bytes(data)
    with pytest.raises(ImageError, match="limit of 80,000,000"):
        read_image("huge.png")


def test_a_batch_goes_on_past_bad_images():
    Image.fromarray(leaf()[0]).save("good.jpg")
    Path("cut.jpg").write_bytes(Path("good.jpg").read_bytes()[:3000])
    Path("text.png").write_text("no image")
    with pytest.warns(UserWarning, match=r"cut\.jpg.*\ntext\.png.*\nabsent\.png"):
        table = LeafReader().transform(pd.Series(["cut.jpg", "good.jpg", "text.png", "absent.png"], list("abcd")))
    assert table.notna().any(axis=1).to_dict() == {"a": False, "b": True, "c": False, "d": False}
    pd.testing.assert_series_equal(
        LeafReader(n_jobs=1).transform("good.jpg").iloc[0], table.loc["b"], check_names=False
    )


def run(*arguments, fails=False):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == fails, result.output
    return result


def table_of(result):
    return pd.read_csv(io.StringIO(result.stdout), keep_default_na=False)


@pytest.fixture(scope="module")
def herbarium(tmp_path_factory):
    folder = tmp_path_factory.mktemp("herbarium")
    for name, form in SPECIES.items():
        (folder / name).mkdir()
        for at in range(5):
            Image.fromarray(leaf(70 * at, 130, width=0.24 + at / 50, **form)[0]).save(folder / name / f"{at}.PNG")
    (folder / "lobed" / "broken.jpg").write_text("no image")
    (folder / "lobed" / "._0.PNG").write_text("no image")
    return folder


def test_a_folder_of_classes_to_answers(herbarium):
    fitted = run("fit", herbarium, "--read", "leaves", "-o", "model.nc")
    assert "Read 15 rows" in fitted.stdout
    assert "broken.jpg" in fitted.stderr
    files = [herbarium / "toothed" / "0.PNG", herbarium / "lobed" / "broken.jpg", herbarium / "smooth" / "1.PNG"]
    found = table_of(run("predict", "model.nc", *files, "--pictures", "drawn"))
    assert (
        found["decision"].tolist()
        == found["margin_says"].tolist()
        == found["label_1"].tolist()
        == ["toothed", "", "smooth"]
    )
    assert (found["problem"] != "").tolist() == [False, True, False]
    assert sorted(path.name for path in Path("drawn").iterdir()) == ["1-0.PNG.png", "3-1.PNG.png"]
    run("predict", "model.nc", herbarium, "-o", "all.nc")
    assert (cs.load("all.nc")["problem"] != "").sum() == 1


def test_fit_detects_once_and_saves_before_it_draws(herbarium, monkeypatch):
    def interrupted(self):
        raise KeyboardInterrupt

    calls, find = [], leaf_reader.find_blade
    monkeypatch.setattr(leaf_reader, "find_blade", lambda image: calls.append(1) or find(image))
    monkeypatch.setattr(Sketches, "write", interrupted)
    result = CliRunner().invoke(
        app, ["fit", str(herbarium), "--read", "leaves", "--pictures", "drawn", "-o", "model.nc"]
    )
    assert result.exit_code != 0
    assert (len(calls), cs.load("model.nc").classes_.tolist()) == (15, sorted(SPECIES))


def test_a_manifest_with_only_bark():
    y = ["furrowed", "ringed"] * 6
    for at, kind in enumerate(y):
        Image.fromarray(bark(kind, at)).save(f"{at}.png")
    pd.DataFrame({"Bark": [f"{at}.png" for at in range(12)], "species": y}).to_csv("trees.csv", index=False)
    run("fit", "trees.csv", "--read", "leaves", "--target", "species", "-o", "model.nc")
    found = table_of(run("predict", "model.nc", "trees.csv"))
    assert (found["Bark"][0], found["decision"].tolist()) == ("0.png", y)


def test_a_manifest_as_a_spreadsheet_saves_it(herbarium):
    rows = [f"{name}\\{at}.PNG;{name.upper() if at == 1 else name};{name}/0.PNG" for name in SPECIES for at in range(5)]
    (manifest := herbarium / "list.csv").write_text("\n".join(["My leaves", "", "File;Species;Bark", *rows]), "utf-16")
    assert "with --target" in run("fit", manifest, "--read", "leaves", "-o", "model.nc", fails=True).stderr
    assert "bark" in run("fit", manifest, "--read", "leaves", "--target", "species", "-o", "model.nc").stdout
    found = table_of(run("predict", "model.nc", manifest))
    assert found["decision"].tolist() == found["bark_says"].tolist() == np.repeat(list(SPECIES), 5).tolist()


def test_documents_with_detectors_of_ones_own(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = "from pictures import *\nfrom consilience.detectors import DocumentReader as D\n"
    Path("my_readers.py").write_text(code + "a, b = (D(face=Portraits(), text=Lines(level)) for level in (60, 70))")
    for name, zone in {"passport": 2, "licence": 0}.items():
        Path("scans", name).mkdir(parents=True)
        for at in range(5):
            for side in ("front", "Back")[: 1 + at % 2]:
                Image.fromarray(card(zone=zone)).save(f"scans/{name}/{at}_{side}.png")
    assert "Read 10 rows" in run("fit", "scans", "--read", "my_readers.py:a", "-o", "model.nc").stdout
    found = table_of(run("predict", "model.nc", "scans", "--read", "my_readers.py:a"))
    assert found["decision"].tolist() == ["licence"] * 5 + ["passport"] * 5
    assert found["sources"].tolist()[:2] == [9, 13]
    Image.fromarray(desk(None, None)).save("desk.png")
    (empty,) = table_of(run("predict", "model.nc", "desk.png", "--read", "my_readers.py:a")).itertuples()
    assert (empty.decision, "no page was found" in empty.problem) == ("", True)
    assert "darkest was 60" in run("predict", "model.nc", "scans", "--read", "my_readers.py:b", fails=True).stderr
    assert "--read FILE.py:NAME" in run("predict", "model.nc", "scans", fails=True).stderr
    assert "100.0%" in run("evaluate", "scans", "--read", "my_readers.py:a", "--folds", 2, "-o", "report").stdout
