"""From the image of a page to its sources."""

import cv2
import numpy as np
import pandas as pd
import pytest
from pictures import CODES, Lines, Portraits, card, with_code
from sklearn.base import clone

import consilience as cs
from consilience import presets
from consilience.detectors import DocumentReader, ScharrBarcodes, reader_of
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


def test_the_published_preset_has_six_ratios():
    reader, fusion = presets.documents(published=True, face=Portraits(), text=Lines())
    table = reader.transform([(card(face=face), card()) for face in (True, False) * 3])
    assert (
        list(table)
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
