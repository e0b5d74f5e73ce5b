"""Leaves and bark with a pretrained embedding, and things of no known class."""

import io
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import helper
from pictures import bark, leaf
from PIL import Image
from typer.testing import CliRunner

import consilience as cs
from consilience import presets
from consilience.cli import app
from consilience.detectors import PlantReader, reader_of
from consilience.detectors.embeddings import Embedder
from consilience.models.sources.embedding import _RIDGE, _Regression

COLOURS = {"oak": (50, 110, 40), "maple": (190, 50, 30), "birch": (200, 180, 40)}


def pooling(path, cell=56):
    """Write a network that gives the mean colour of each cell of a grid."""
    nodes = [
        helper.make_node("AveragePool", ["x"], ["cells"], kernel_shape=[cell] * 2, strides=[cell] * 2),
        helper.make_node("Flatten", ["cells"], ["y"]),
    ]
    ends = [
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)] for n, s in [("x", [1, 3, 224, 224]), ("y", None)]
    ]
    graph = helper.make_graph(nodes, "test", *ends)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path


def run(*arguments, fails=False):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == fails, result.output
    return result


def answers(*arguments):
    return pd.read_csv(io.StringIO(run("predict", *arguments).stdout), keep_default_na=False)


@pytest.fixture(scope="module")
def garden(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("garden"), []
    for species, colour in COLOURS.items():
        for at in range(6):
            rows.append((f"{species}{at}_leaf.png", f"{species}{at}_bark.png", species))
            Image.fromarray(leaf(at * 3, 90, width=0.26 + at / 80, colour=colour)[0]).save(folder / rows[-1][0])
            Image.fromarray(bark("spotted", at) // 2 + np.uint8(colour) // 2).save(folder / rows[-1][1])
    pooling(folder / "net.onnx")
    return folder, pd.DataFrame(rows, columns=["leaf", "bark", "species"])


def test_either_organ_may_be_empty_and_an_unknown_thing_gets_no_decision(garden, monkeypatch):
    monkeypatch.chdir(garden[0])
    trees = garden[1].copy()
    trees.loc[0, "leaf"] = trees.loc[7, "bark"] = None
    trees.to_csv("both.csv", index=False)
    run("fit", "both.csv", "--read", "plants", "--models", "net.onnx", "--target", "species", "-o", "both.nc")
    found = answers("both.nc", "both.csv", "--pictures", "drawn")
    assert found["decision"].tolist() == trees["species"].tolist()
    assert found["leaf"][0] == "oak0_bark.png"
    assert len(list((garden[0] / "drawn").iterdir())) == 34
    Image.fromarray(bark("ringed", 0) // np.uint8((9, 9, 1))).save("blue.png")
    (unknown,) = answers("both.nc", "blue.png").itertuples()
    assert (unknown.decision, unknown.problem) == ("", "it is unlike every training picture")
    assert "leaf_embedding" in unknown.unfamiliar
    assert unknown.label_1 in COLOURS
    assert unknown.probability_1 < 0.5
    other = run("predict", "both.nc", "blue.png", "--models", pooling("other.onnx", 112), fails=True)
    assert "another image reader" in other.stderr


def test_a_manifest_with_only_bark_makes_a_model_of_bark(garden, monkeypatch):
    monkeypatch.chdir(garden[0])
    garden[1].drop(columns="leaf").to_csv("bark.csv", index=False)
    run("fit", "bark.csv", "--read", "plants", "--models", "net.onnx", "--target", "species", "-o", "bark.nc")
    assert list(cs.load("bark.nc").sources_) == ["bark", "bark_embedding"]
    assert answers("bark.nc", "maple2_bark.png")["decision"].tolist() == ["maple"]
    assert reader_of(cs.load("bark.nc"), models=garden[0]).parts == ("bark",)


def test_descriptors_drop_out_where_there_is_no_outline(garden):
    reader = presets.plants(["leaf"], embedding=garden[0] / "net.onnx").reader
    table, problems = reader.read([leaf(size=90)[0], bark("spotted", 0)])
    assert table[["shape.1", "leaf_embedding.48"]].notna().to_numpy().tolist() == [[True, True], [False, True]]
    assert problems.tolist() == ["", ""]


def test_the_tables_of_two_organs_can_be_joined(garden):
    folder, trees = garden
    leaves, trunks = (
        PlantReader([organ], embedding=folder / "net.onnx").transform(trees[organ].map(folder.joinpath))
        for organ in ("leaf", "bark")
    )
    fusion = presets.plants(embedding=folder / "net.onnx").fusion.fit(leaves.join(trunks), trees["species"])
    assert fusion.score(trunks, trees["species"]) == 1


def test_an_onnx_network_needs_no_torch(garden):
    code = (
        "import sys; sys.modules['transformers'] = None\n"
        "from consilience.detectors import PlantReader\n"
        "table = PlantReader(['bark'], embedding='net.onnx').transform(['oak0_bark.png'])\n"
        "print(table.count().sum(), 'torch' in sys.modules)\n"
        "PlantReader().fit()"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=garden[0], capture_output=True, text=True, check=False)
    assert done.stdout.split() == [str(72 + 48 + 1), "False"]
    assert "the extra 'embeddings'" in done.stderr


def test_a_network_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "junk.onnx").write_text("junk")
    with pytest.raises(ValueError, match=r"junk\.onnx does not work"):
        PlantReader(embedding=tmp_path / "junk.onnx").transform([leaf()[0]])
    for settings in [{"embedding": tmp_path}, {"embedding": "absent"}, {"models": tmp_path / "absent"}]:
        with pytest.raises(FileNotFoundError, match=r"config\.json|no file or folder"):
            PlantReader(**settings).fit()


def test_a_folder_gives_the_class_token_of_its_model(tmp_path):
    import torch
    from transformers import Dinov2Config, Dinov2Model

    model = Dinov2Model(Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)).eval()
    model.save_pretrained(tmp_path / "tiny")
    colour = (np.array([200, 100, 50]) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    expected = model(torch.tensor(colour).float()[None, :, None, None].expand(1, 3, 224, 224)).pooler_output[0].detach()
    found = Embedder("tiny", models=tmp_path).embed(np.full((300, 400, 3), (200, 100, 50), np.uint8))
    np.testing.assert_allclose(found, expected / expected.norm(), atol=1e-5)
    (tmp_path / "tiny").rename(tmp_path / "dinov2-small")
    with pytest.raises(ValueError, match="damaged or another model"):
        PlantReader(models=tmp_path).fit()


def test_real_bark_with_the_default_network(shared_data):
    reader, fusion = presets.plants(["bark"])
    try:
        assert reader.identity()["embedding"]["file"].startswith("facebook/dinov2-small@")
    except FileNotFoundError as error:
        pytest.skip(str(error))
    files = [path for folder in sorted(shared_data("bark").glob("*/"))[:3] for path in sorted(folder.iterdir())[::3]]
    table, y = reader.transform([*files, next(shared_data("documents").glob("*.jpg"))]), [f.parent.name for f in files]
    with pytest.warns(UserWarning, match="unlike every training picture"):
        result = fusion.fit(table[:-1], y).infer(table)
    assert result["decision"].values[:-1].tolist() == y
    assert result["recognised"].values.tolist() == [True] * len(y) + [False]


def clusters(classes, rows, seed):
    y = np.tile(classes, rows)
    return np.random.default_rng(0).normal(size=(12, 20))[y] + np.random.default_rng(seed).normal(
        0, 0.5, (len(y), 20)
    ), y


@pytest.mark.filterwarnings("ignore:.*unlike")
@pytest.mark.parametrize("engine", [cs.BayesFusion, cs.BeliefFusion])
def test_unseen_classes_are_refused_and_every_answer_allows_for_them(engine, tmp_path):
    (X, y), (known, truth), (unseen, _) = (
        clusters(range(8), 15, 1),
        clusters(range(8), 30, 2),
        clusters(range(8, 12), 30, 3),
    )
    cs.save(engine({"photo": cs.Embedding()}).fit({"photo": X}, y), tmp_path / "model.nc")
    fusion, rows = cs.load(tmp_path / "model.nc"), {"photo": np.vstack([known, unseen, np.full(20, np.nan)])}
    result, ends = fusion.infer(rows), [len(known), len(known) + len(unseen)]
    old, new, missing = np.split(result["recognised"].to_numpy(), ends)
    assert (old.mean() > 0.9, new.mean() < 0.05, missing.all()) == (True, True, True)
    assert result["unfamiliar"][~result["recognised"]].all()
    assert (result["decision"][: ends[0]] == truth).mean() > 0.98
    assert result["probability"][ends[0] :].max() < 0.9
    np.testing.assert_allclose(result["probability"].sum("label"), 1)
    np.testing.assert_allclose(fusion.predict_proba(rows), result["probability"])
    np.testing.assert_allclose(fusion.top(rows, 1)["probability"][:, 0], result["probability"].max("label"))
    sizes = fusion.predict_set(rows).sum("label")
    assert (sizes[~result["recognised"]] == 8).all()
    assert sizes[: ends[0]].median() == 1


def test_intervals_and_the_torch_module_heed_an_unseen_class():
    (X, y), (unseen, _) = clusters(range(8), 15, 1), clusters(range(8, 12), 2, 3)
    fusion, rows = cs.BayesFusion({"photo": cs.Embedding()}).fit({"photo": X}, y), {"photo": unseen}
    posterior = fusion.posterior({"photo": X}, y, draws=20)
    with pytest.warns(UserWarning, match="unlike every training picture"):
        assert fusion.intervals(posterior, rows)["probability"].max() < 0.5
    with pytest.warns(UserWarning, match="unlike every training picture"):
        inputs, expected = fusion.to_torch().inputs(rows), fusion.predict_proba(rows)
    np.testing.assert_allclose(fusion.to_torch()(inputs).exp(), expected)


def test_leaving_a_class_out_agrees_with_fitting_without_it():
    X, y = clusters(range(3), 12, 1)
    whole = _Regression(X, y)
    centres = whole.centres[2:]
    kernel, gram = (np.exp(-((rows[:, None] - centres) ** 2).sum(axis=2) / whole.width) for rows in (X, centres))
    seen = kernel[y > 0]
    dual = np.linalg.solve(seen.T @ seen + _RIDGE * gram, seen.T @ np.eye(3)[y[y > 0]])
    np.testing.assert_allclose(np.sort(whole.unseen(0)), np.sort((kernel[y == 0] @ dual).max(axis=1)), rtol=1e-5)
