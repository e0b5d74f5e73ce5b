"""From the image of a leaf to its sources."""

import cv2
import numpy as np
import pandas as pd
import pytest
from pictures import SPECIES, bark, card, desk, leaf
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import consilience as cs
from consilience import presets
from consilience.detectors import LeafReader
from consilience.detectors.leaves.blade import find_blade

BLACK, WHITE = (0, 0, 0), (255, 255, 255)
SCENES = {
    "scan": {},
    "white silhouette": {"colour": WHITE, "ground": BLACK},
    "black silhouette": {"colour": BLACK, "ground": WHITE},
    "shadow": {"shadow": True},
    "blue cloth": {"ground": (40, 60, 160)},
    "autumn": {"colour": (225, 190, 60), "shadow": True},
}


def proportions(image):
    """The blade's area over its squared length, and the direction of its apex in degrees from straight up."""
    blade = find_blade(image)
    return blade.mask.sum() / abs(blade.axis) ** 2, np.angle(blade.axis * 1j, deg=True)


ALONG = np.linspace(0, 1, 1000)
AREA = np.mean(0.6 * np.sin(np.pi * ALONG**0.7))


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize(("angle", "size"), [(0, 300), (130, 150), (-70, 600)])
def test_the_blade_is_found_without_its_stalk(scene, angle, size):
    area, direction = proportions(leaf(angle, size, **SCENES[scene])[0])
    assert area == pytest.approx(AREA, rel=0.06)
    assert direction == pytest.approx(angle, abs=3)


def test_a_photograph_with_grain_and_uneven_light():
    image = leaf(40, shadow=True)[0] * np.linspace(0.7, 1, 600)[:, None] + np.random.default_rng(0).normal(
        0, 4, (600, 600, 3)
    )
    np.testing.assert_allclose(proportions(image.clip(0, 255).astype(np.uint8)), (AREA, 40), rtol=0.06)


@pytest.mark.parametrize("width", [0.3, 0.03], ids=["blade", "needle"])
@pytest.mark.parametrize("light", ["spot", "shade", "hard shadow"])
def test_the_outline_follows_the_leaf_and_not_the_light(light, width):
    y, x = np.ogrid[-1:1:600j, -1:1:600j]
    lights = {"spot": 0.55 + 0.45 * np.exp(-4 * (x**2 + y**2)), "shade": 0.75 - 0.25 * np.tanh(6 * (x + y - 0.2))}
    lights["hard shadow"] = np.where(x + y / 3 > 0.05, 0.65, 1)
    image = leaf(40, 220, width=width, stalk=0)[0]
    lit = np.pad(image, [(80, 80), (80, 80), (0, 0)], mode="edge") * lights[light][..., None]
    assert proportions(lit.astype(np.uint8))[0] == pytest.approx(proportions(image)[0], rel=0.15)


def test_a_ruler_at_the_side_is_passed_over():
    image = leaf(40)[0]
    image[-50:], image[-50:-30, ::10] = (230, 200, 60), 0
    np.testing.assert_allclose(proportions(image), (AREA, 40), rtol=0.06)


def test_a_leaf_on_a_sheet_on_a_table():
    image = cv2.copyMakeBorder(leaf(40)[0], 80, 60, 150, 90, cv2.BORDER_CONSTANT, value=(110, 70, 40))
    np.testing.assert_allclose(proportions(image), (AREA, 40), rtol=0.06)


def test_a_narrow_strip_of_paper_is_no_leaf():
    strip = leaf(width=0.1)[0][:, 230:370]
    image = cv2.copyMakeBorder(strip, 50, 50, 150, 150, cv2.BORDER_CONSTANT, value=(110, 70, 40))
    assert proportions(image)[0] == pytest.approx(AREA / 3, rel=0.15)


def test_a_leaf_without_a_stalk_is_oriented_by_its_form():
    assert proportions(leaf(100, stalk=0, teeth=30)[0])[1] == pytest.approx(100, abs=4)


def test_only_a_silhouette_has_no_texture():
    grey = cv2.cvtColor(leaf()[0], cv2.COLOR_RGB2GRAY)
    table = LeafReader().transform([leaf()[0], grey, leaf(colour=BLACK)[0]])
    assert table.filter(like="texture").isna().sum(axis=1).tolist() == [0, 8, 72]
    assert table.filter(regex="^(?!texture)").notna().all(axis=None)


def test_an_image_without_a_leaf_is_flagged():
    rng, speck = np.random.default_rng(0), np.full((500, 500), 255, np.uint8)
    speck[100:108, 100:110] = 0
    text = cv2.putText(np.full((200, 900), 255, np.uint8), "one two three four five six", (20, 100), 0, 2, 0, 2)
    box = np.pad(np.zeros((200, 300), np.uint8), 50, constant_values=255)
    images = [np.zeros((99, 99), np.uint8), rng.integers(256, size=(300, 300, 3)), speck, text, box]
    images += [bark("furrowed", 0), card(), desk(None, None), np.hstack([leaf()[0], leaf(teeth=30)[0]])]
    table, problems = LeafReader().read(images)
    assert problems.str.contains("no leaf").tolist() == [True] * len(images)
    assert table.isna().all(axis=None)


def herbarium(count, rng):
    y = list(SPECIES) * count
    options = [{"width": rng.uniform(0.22, 0.34), **SPECIES[name]} for name in y]
    return [leaf(rng.uniform(0, 360), rng.integers(150, 300), **own)[0] for own in options], y


def test_a_pipeline_names_species_and_keeps_a_shuffled_index_apart():
    images, y = herbarium(6, np.random.default_rng(0))
    y = pd.Series(y, index=np.random.default_rng(0).permutation(len(y)))
    assert cross_val_score(make_pipeline(*presets.leaves()), images, y, cv=2).min() > 0.85
    table = LeafReader().transform(images)
    assert cs.BayesFusion().fit(table, y).predict(table).tolist() == y.tolist()


def test_bark_tells_apart_what_the_leaf_cannot():
    y = ["furrowed", "ringed"] * 6
    reader, fusion = presets.leaves(["bark"])
    table = reader.transform({"leaf": [leaf(size=120)[0]] * 12, "bark": [bark(name, at) for at, name in enumerate(y)]})
    assert fusion.fit(table[:8], y[:8]).predict(table[8:]).tolist() == y[8:]


def test_the_published_preset_ranks_species():
    images, y = herbarium(6, np.random.default_rng(1))
    reader, fusion = presets.leaves(published=True)
    table = reader.transform(images)
    fusion.set_params(**{f"{name}__estimator__n_estimators": 10 for name in fusion.sources}).fit(table[:15], y[:15])
    assert fusion.rule_ == "dpcr"
    assert fusion.top(table[15:], 10)["label"].sel(rank=1).values.tolist() == y[15:]


def test_real_scans(shared_data):
    manifest = pd.read_csv(shared_data("swedish_leaf") / "manifest.csv").groupby("label").head(10)
    table = LeafReader().transform(manifest["file"].map(shared_data("swedish_leaf").joinpath))
    assert cross_val_score(cs.BayesFusion(), table, manifest["label"], cv=2).mean() > 0.9


def test_real_photographs_are_told_from_bark_and_documents(shared_data):
    def refused(paths):
        return (LeafReader().read(paths).problems != "").mean()

    assert refused(sorted(shared_data("leaf_photos").glob("*/*"))[::15]) == 0
    assert refused(sorted(shared_data("bark").glob("*/*"))[::30]) == 1
    assert refused(sorted(shared_data("documents").glob("*.jpg"))[::15]) > 0.8


def test_labels_align_by_index_wherever_the_input_has_one():
    images, y = herbarium(4, np.random.default_rng(0))
    read = LeafReader().transform({"leaf": pd.Series(images)})
    for table in (read, read.rename_axis("position")):
        assert cs.BayesFusion().fit(table, pd.Series(y)[::-1]).predict(table).tolist() == y
