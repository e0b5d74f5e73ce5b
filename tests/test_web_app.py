"""From pictures to a species in one exported file, and in the app with no network."""

import re
from urllib.parse import urlparse

import numpy as np
import onnx
import pandas as pd
import pytest
from browser import BROWSER, WEB, build, chromium, phone, photograph, served
from exported import inputs_of, opened
from numpy.testing import assert_allclose
from onnx import helper
from pictures import bark, leaf
from PIL import Image

import consilience as cs
from consilience import presets
from consilience.detectors.embeddings import _middle
from consilience.detectors.images import read_image

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike")
in_a_browser = pytest.mark.skipif(
    BROWSER is None or not (WEB / "node_modules").is_dir(), reason="needs Chromium, and `npm install` in examples/web"
)
COLOURS = {"oak": (50, 110, 40), "maple": (190, 50, 30), "birch": (200, 180, 40)}


def plant(species, number):
    colour = COLOURS[species]
    blade = leaf(number * 3, 90, width=0.26 + number / 80, colour=colour)[0]
    return blade, bark("spotted", number) // 2 + np.uint8(colour) // 2


def read(reader, samples):
    """One descriptor of the leaf is enough."""
    return reader.transform(samples).filter(regex="^(shape|leaf|bark|_reader)")


@pytest.fixture(scope="module")
def garden(tmp_path_factory):
    """The network gives the mean colour of each cell of a grid. Only two birch leaves have an outline."""
    folder = tmp_path_factory.mktemp("garden")
    nodes = [helper.make_node("AveragePool", ["x"], ["cells"], kernel_shape=[16] * 2, strides=[16] * 2)]
    nodes.append(helper.make_node("Flatten", ["cells"], ["y"]))
    ends = [[helper.make_tensor_value_info(n, 1, shape)] for n, shape in [("x", [1, 3, 64, 64]), ("y", None)]]
    graph = helper.make_graph(nodes, "test", *ends)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), folder / "net.onnx")
    reader, fusion = presets.plants(embedding=folder / "net.onnx")
    table = read(reader, [plant(species, number) for species in COLOURS for number in range(6)])
    table.loc[14:, table.columns.str.startswith("shape")] = np.nan
    kept = {name: fusion.sources[name] for name in ("shape", "leaf_embedding", "bark", "bark_embedding")}
    fusion.set_params(sources=kept).fit(table, np.repeat(list(COLOURS), 6))
    cs.export(fusion, folder / "plants.onnx", models=folder)
    return folder, reader, fusion


def embeddings_alone(reader, samples):
    table = read(reader, samples)
    table.loc[:, ~table.columns.str.contains("embedding|_reader")] = np.nan
    return table


def test_one_file_goes_from_pictures_to_the_species(garden):
    folder, reader, fusion = garden
    session, about = opened(folder / "plants.onnx")
    samples = [
        plant("oak", 7),
        (plant("maple", 2)[0], None),
        (None, plant("birch", 8)[1]),
        (None, bark("ringed", 0) // np.uint8((9, 9, 1))),
    ]
    given = {own.name: np.full((4, *own.shape[1:]), np.nan, np.float32) for own in session.get_inputs()}
    assert given["leaf"].shape == given["bark"].shape == (4, about["side"], about["side"], 3) == (4, 64, 64, 3)
    for row, sample in enumerate(samples):
        for organ, picture in zip(("leaf", "bark"), sample, strict=True):
            given[organ][row] = np.nan if picture is None else _middle(picture, 64)
    result = fusion.infer(embeddings_alone(reader, samples))
    outputs = "probability", "known", "recognised"
    for name, values in zip(outputs, session.run(outputs, given), strict=True):
        assert_allclose(values, result[name], atol=1e-3)
    assert result["recognised"].values[[1, 3]].tolist() == [True, False]
    assert (folder / "plants.onnx").read_bytes().count(b'"\x0bAveragePool') == 1

    # The descriptors stay as inputs. That which has its organ's name gets another.
    table = read(reader, samples).rename(columns=lambda name: re.sub(r"^bark\.", "bark_descriptor.", name))
    table.loc[:, table.columns.str.startswith("shape")] = np.nan
    expected = fusion.predict_proba(table.rename(columns=lambda name: name.replace("_descriptor", "")))
    assert_allclose(session.run(["probability"], given | inputs_of(about, table))[0], expected, atol=1e-3)
    assert about["sources"][0]["classes_left_out"] == ["birch"]


def test_the_network_must_be_the_one_of_training(garden, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"net\.onnx.*--models"):
        cs.export(garden[2], tmp_path / "plants.onnx")
    other = onnx.load(garden[0] / "net.onnx")
    other.doc_string = "trained further"
    onnx.save(other, tmp_path / "net.onnx")
    with pytest.raises(ValueError, match="another image reader"):
        cs.export(garden[2], tmp_path / "plants.onnx", models=tmp_path)


def test_a_torch_network_is_exported_in_8_bits(tmp_path):
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=56)
    Dinov2Model(config).save_pretrained(tmp_path / "net")
    reader = presets.plants(["bark"], embedding=tmp_path / "net").reader
    pictures = [plant(species, number)[1] for species in COLOURS for number in range(5)]
    table = reader.transform(pictures).filter(regex="embedding|_reader")
    fusion = cs.BayesFusion({"bark_embedding": cs.Embedding()}).fit(table, np.repeat(list(COLOURS), 5))
    cs.export(fusion, tmp_path / "bark.onnx", models=tmp_path)
    assert len(set(re.findall(rb"\w+_packed", (tmp_path / "bark.onnx").read_bytes()))) >= 6
    session = opened(tmp_path / "bark.onnx")[0]
    given = {
        "bark": np.float32([_middle(own, 224) for own in pictures]),
        "bark_embedding": np.full((15, 16), np.nan, "f"),
    }
    (vectors,) = session.run(["bark_vector"], given)
    assert_allclose(vectors, table.filter(like="bark_embedding"), atol=0.02)
    (alone,) = session.run(["bark_vector"], {name: values[7:8] for name, values in given.items()})
    assert (alone == vectors[7]).all()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@in_a_browser
def test_the_app_keeps_its_model_and_names_a_photograph_with_no_network(garden, browser, tmp_path):
    folder, reader, fusion = garden
    blade, trunk = plant("maple", 4)
    # As a phone saves it: on its side, with a note of how to turn it.
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(blade).rotate(90, expand=True).save(tmp_path / "leaf.jpg", exif=exif, quality=95)
    Image.fromarray(trunk).save(tmp_path / "bark.png")
    Image.new("RGB", (4000, 3000), "blue").save(tmp_path / "sky.jpg")
    with phone(browser) as page:
        with served(build(tmp_path / "app")) as address:
            page.goto(address)
            page.set_input_files("#file", folder / "plants.onnx")
            page.get_by_text("Ready to work offline").wait_for()
            assert not page.context.new_cdp_session(page).send("Page.getAppManifest")["errors"]
        page.context.set_offline(True)
        page.reload()
        page.get_by_text("No picture yet").wait_for()
        files = [tmp_path / "leaf.jpg", None]
        for organ, file in ("leaf", tmp_path / "leaf.jpg"), ("bark", tmp_path / "bark.png"):
            files[organ == "bark"] = file
            top = fusion.top(embeddings_alone(reader, [tuple(files)]), 10).isel(sample=0)
            assert photograph(page, organ, file) == top["label"][0] == "maple"
            shown = page.locator("#classes progress").evaluate_all("bars => bars.map(bar => bar.value)")
            assert_allclose(shown, top["probability"], atol=0.01)
        assert all(text.startswith("maple, ") for text in page.locator("#organs output").all_inner_texts())
        cut = page.evaluate("[...document.querySelector('canvas').getContext('2d').getImageData(0, 0, 64, 64).data]")
        assert_allclose(np.reshape(cut, (64, 64, 4))[..., :3], _middle(read_image(tmp_path / "leaf.jpg"), 64), atol=2)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

        assert page.inner_text("#remark") == ""
        Image.fromarray(plant("oak", 4)[1]).save(tmp_path / "other.png")
        photograph(page, "bark", tmp_path / "other.png")
        assert "suggest different species" in page.inner_text("#remark")
        assert page.locator("#suspect").is_hidden()

        page.get_by_label("Remove bark").click()
        page.get_by_text("No picture", exact=True).wait_for()
        assert photograph(page, "leaf", tmp_path / "sky.jpg") == "No such plant is known"
        assert photograph(page, "leaf", folder / "net.onnx") == "No picture yet"
        assert "net.onnx is not a picture" in page.inner_text("#problem")


@in_a_browser
def test_a_built_in_model_works_offline_until_a_new_build_replaces_it(garden, browser, tmp_path):
    cs.export(
        cs.NumberFusion().fit(
            pd.DataFrame(np.random.default_rng(0).normal(np.c_[:50], 1, (50, 3)), columns=list("abc"))
        ),
        tmp_path / "number.onnx",
    )
    with phone(browser) as page:
        with served(build(tmp_path / "host" / "app", garden[0] / "plants.onnx").parent) as address:
            page.goto(f"{address}app/")
            page.get_by_text("Ready to work offline").wait_for()
        page.goto(f"{address}app/index.html?from=home")
        page.get_by_text("No picture yet").wait_for()
        with served(build(tmp_path / "host" / "app", tmp_path / "number.onnx").parent, urlparse(address).port):
            page.evaluate("""async () => {
                const changed = new Promise((resolve) => navigator.serviceWorker.oncontrollerchange = resolve);
                await (await navigator.serviceWorker.ready).update();
                await changed;
            }""")
        page.reload()
        page.get_by_label("a a").fill("20")
        page.get_by_text(re.compile(r"From 1\d\.\d+ to 2\d\.\d+, at 90%")).wait_for()
