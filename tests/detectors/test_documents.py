"""From the image of a page to its sources."""

import io

import cv2
import numpy as np
import pandas as pd
import pytest
from pictures import CODES, Lines, Portraits, card, desk, overlap, with_code
from sklearn.base import clone

import consilience as cs
from consilience import presets
from consilience.detectors import DocumentReader, ImageError, ScharrBarcodes, reader_of
from consilience.detectors.images import read_image

READER = DocumentReader(face=Portraits(), text=Lines())


def row(image):
    return READER.transform([image]).iloc[0]


def test_the_measurements_are_those_of_the_drawing():
    expected = {"face_front": 120 * 160 / 256_000, "text_front": 580 * 286 / 256_000, "barcode_front": 0}
    expected |= {"mrz_front": 2, "face_x": 100 / 640, "face_y": 0.4, "aspect": 1.6}
    np.testing.assert_allclose(row(card())[list(expected)], list(expected.values()), atol=0.005)


def test_a_misnamed_back_is_not_taken_for_a_missing_one():
    with pytest.raises(ValueError, match="'reverse' holds images"):
        READER.transform({"Front": [card()], "reverse": [card()]})
    assert READER.transform({"scan": [card()]})["mrz_front"].tolist() == [2]


def test_no_back_is_missing_and_nothing_found_is_zero():
    table = READER.transform([(card(), None), (card(face=False), np.full((400, 640), 200, np.uint8))])
    assert table.filter(like="_back").iloc[0].isna().all()
    assert (table.filter(like="_back").iloc[1] == 0).all()
    assert table["face_front"][1] == 0
    assert table.loc[1, ["face_x", "face_y"]].isna().all()


@pytest.mark.parametrize("page", [card(), card(face=False), card(face=False, zone=0)], ids=["face", "zone", "text"])
@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_turned_page_reads_the_same(page, turns):
    np.testing.assert_allclose(row(np.rot90(page, turns)), row(page), atol=0.03)


@pytest.mark.parametrize(("ground", "angle"), [((255, 255, 255), 0), ((90, 70, 50), 0), ((90, 70, 50), 12)])
def test_a_margin_is_cropped(ground, angle):
    framed = cv2.copyMakeBorder(card(), 150, 110, 90, 200, cv2.BORDER_CONSTANT, value=ground)
    framed = cv2.warpAffine(framed, cv2.getRotationMatrix2D((400, 350), angle, 1), (930, 660), borderValue=ground)
    np.testing.assert_allclose(row(framed)[:7], row(card())[:7], atol=0.02)


CORNERS = {
    "askew": [(130, 330), (520, 260), (570, 500), (175, 575)],
    "in perspective": [(170, 300), (530, 300), (570, 520), (130, 520)],
    "on its side": [(500, 200), (520, 620), (255, 630), (240, 215)],
    "with a corner outside": [(330, 330), (700, 270), (738, 505), (368, 565)],
}


@pytest.mark.parametrize("thumb", [False, True])
@pytest.mark.parametrize("pose", CORNERS)
def test_a_page_is_found_on_a_cluttered_desk(pose, thumb):
    picture = desk(card(), CORNERS[pose], thumb=thumb)
    page = READER.detect(picture)
    assert overlap(page.corners * picture.shape[1::-1], CORNERS[pose]) > 0.95
    np.testing.assert_allclose(page.face.centres[0] / page.image.shape[1::-1], (100 / 640, 0.4), atol=0.03)


def test_the_slant_of_the_camera_does_not_change_the_aspect():
    tilt = cv2.Rodrigues(np.array([0.6, 0.1, 0.0]))[0]
    points = np.array([(-0.8, -0.5, 0), (0.8, -0.5, 0), (0.8, 0.5, 0), (-0.8, 0.5, 0)]) @ tilt.T + (0, 0, 2.8)
    assert row(desk(card(), 800 * points[:, :2] / points[:, 2:] + (360, 480)))["aspect"] == pytest.approx(1.6, rel=0.03)


def test_a_picture_without_a_page_is_a_problem():
    table, problems = READER.read([desk(None, None), np.full((400, 640), 200, np.uint8)])
    assert problems.str.contains("no page was found").all()
    assert table.isna().all(axis=None)
    with pytest.raises(ImageError, match="no page was found"):
        READER.detect(desk(None, None))


def test_the_published_ratios_are_shares_of_the_whole_picture():
    framed = cv2.copyMakeBorder(card(), 200, 200, 320, 320, cv2.BORDER_CONSTANT, value=(120, 120, 120))
    reader = presets.documents(published=True, face=Portraits(), text=Lines()).reader
    np.testing.assert_allclose(reader.transform([framed]).iloc[0, :2], row(framed)[:2] / 4, rtol=0.03)


def test_real_photographs(shared_data):
    folder, reader = shared_data("document_photos"), DocumentReader(models=shared_data("models"))
    frames = pd.read_csv(folder / "manifest.csv")[::8]
    truths = frames.filter(regex=r"^[xy]\d").to_numpy().reshape(-1, 4, 2)
    found = [reader.detect(folder / name).corners for name in frames["front"]]
    assert np.mean([overlap(*pair) > 0.8 for pair in zip(found, truths, strict=True)]) > 0.8


def printed():
    page = np.full((640, 1000, 3), 240, np.uint8)
    for line in range(14):
        cv2.putText(
            page, "SPECIMEN 0011 0000 Lindholm Illinois <<<<<< 11 JUN 1971", (20, 40 + 44 * line), 0, 1, (0, 0, 0), 2
        )
    return page


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.parametrize("angle", [0, 30, 90])
def test_a_code_is_found_among_text(kind, angle):
    page, truth = with_code(printed(), kind, angle)
    found = ScharrBarcodes().detect(page).mask(page.shape)
    assert (found & truth).sum() / (found | truth).sum() > 0.6


def test_text_and_rules_are_no_code():
    ruled = printed()
    ruled[::40], ruled[:, ::90] = 0, 0
    assert [len(ScharrBarcodes().detect(page)) for page in (printed(), ruled, card())] == [0, 0, 0]


def test_a_saved_model_refuses_other_detectors(tmp_path):
    pages, y = [card(zone=2), card(zone=0)] * 4, ["passport", "licence"] * 4
    pages = [(page, page) for page in pages]
    cs.save(cs.BayesFusion().fit(READER.transform(pages), y), tmp_path / "model.nc")
    fusion = cs.load(tmp_path / "model.nc")
    assert fusion.predict(READER.transform(pages[:2])).tolist() == y[:2]
    other = clone(READER).set_params(text=Lines(70)).transform(pages[:2])
    for call in (fusion.predict, fusion.infer, lambda X: fusion.partial_fit(X, y[:2])):
        with pytest.raises(ValueError, match="text darkest was 60, and is now 70"):
            call(other)
    with pytest.raises(ValueError, match="Portraits, which is not part"):
        reader_of(fusion)


def through_a_file(table):
    return pd.read_csv(io.StringIO(table.to_csv(index=False)))


def joined(table):
    return table.join(pd.DataFrame({"weight": np.arange(len(table)) % 2}))


@pytest.mark.filterwarnings("ignore:Nothing can be learned")
@pytest.mark.parametrize(
    ("at_fit", "later"), [(through_a_file, through_a_file), (joined, joined), (pd.DataFrame.copy, through_a_file)]
)
def test_other_detectors_are_refused_after_a_join_or_a_file(at_fit, later, tmp_path):
    pages, y = [card(zone=2), card(zone=0)], ["passport", "licence"]
    own, other = READER.transform(pages), clone(READER).set_params(text=Lines(70)).transform(pages)
    cs.save(cs.BayesFusion().fit(at_fit(pd.concat([own] * 4, ignore_index=True)), y * 4), tmp_path / "model.nc")
    fusion = cs.load(tmp_path / "model.nc")
    assert fusion.predict(later(own)).tolist() == fusion.predict(own).tolist() == y
    for table in (later(other), other):
        with pytest.raises(ValueError, match="another image reader"):
            fusion.predict(table)
    with pytest.raises(ValueError, match="different image readers"):
        fusion.predict(pd.concat([own, other], ignore_index=True))


def test_the_published_preset_has_six_ratios():
    reader, fusion = presets.documents(published=True, face=Portraits(), text=Lines())
    table = reader.transform([(card(face=face), card()) for face in (True, False) * 3])
    assert (
        list(table)[:-1]
        == list(fusion.sources)
        == [f"{a}_{b}" for b in ("front", "back") for a in ("face", "text", "barcode")]
    )
    assert fusion.fit(table, ["id", "other"] * 3).score(table, ["id", "other"] * 3) == 1


def test_real_passports_and_licences(shared_data):
    folder, reader = shared_data("documents"), DocumentReader(models=shared_data("models"))
    manifest = pd.read_csv(folder / "manifest.csv").query("label in ['passport', 'driving_licence']")
    manifest = manifest.groupby("label").tail(12)
    images = [read_image(folder / name) for name in manifest["front"]]
    table = reader.transform(images)
    assert (table["face_front"] > 0).mean() > 0.9
    assert np.mean((table["mrz_front"].to_numpy() == 2) == (manifest["label"] == "passport")) > 0.85
    turned = reader.transform([np.rot90(image, 1 + at % 3) for at, image in enumerate(images[::4])])
    np.testing.assert_allclose(turned.iloc[:, :7], table.iloc[::4, :7], atol=0.03)
    with pytest.warns(UserWarning, match="Nothing can be learned"):
        fusion = cs.BayesFusion().fit(table, manifest["label"])
    assert reader_of(fusion, models=shared_data("models")).identity() == reader.identity()
