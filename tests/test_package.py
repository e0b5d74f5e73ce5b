"""The product as a new user meets it."""

import doctest
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pictures import SPECIES, leaf
from PIL import Image
from recordings import recorded
from samples import forest
from typer.testing import CliRunner

import consilience as cs
from consilience.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_importing_loads_nothing_heavy():
    loaded = python("-c", "import sys, consilience; print(*sys.modules)").stdout.split()
    assert "consilience" in loaded
    assert not {"numba", "pandas", "pgmpy", "sklearn", "torch", "xarray"} & set(loaded)


def public_functions():
    """Yield each public function, constructor and method, with the docstring that describes its arguments."""
    for module in ("", ".evidence", ".detectors", ".experiments", ".experiments.plots", ".presets"):
        module = import_module(f"consilience{module}")
        for public in (getattr(module, name) for name in module.__all__):
            is_error = inspect.isclass(public) and issubclass(public, Exception)
            if callable(public) and getattr(public, "__module__", "").startswith("consilience") and not is_error:
                yield public
            for name, method in inspect.getmembers(public, callable) if inspect.isclass(public) else ():
                is_ours = (getattr(method, "__module__", None) or "").startswith("consilience")
                # The further hooks of a source serve only the built-in kinds.
                if is_ours and not name.startswith("_") and not issubclass(public, cs.Source):
                    yield method


def test_every_public_function_describes_its_arguments():
    undescribed = set()
    for function in public_functions():
        text = inspect.getdoc(function) or ""
        entries = re.findall(r"^([\w, *]+?)(?: :.*)?$", text.partition("\n---")[2], re.M)
        described = {name.strip("* ") for entry in entries for name in entry.split(",")}
        if not text or set(inspect.signature(function).parameters) - described - {"self", "args", "kwargs"}:
            undescribed.add(function.__qualname__)
    # Users get these from `compile` and `plan`, and never call their constructors.
    assert undescribed <= {"Graph", "Plan"}


def test_the_demo_shows_a_fusion_that_beats_every_camera():
    output = CliRunner().invoke(app, ["demo"], catch_exceptions=False).output
    rows = {row[0]: list(map(float, row[1:])) for row in re.findall(r"(\w[\w ]*?) +(\S+)% +(\S+)% +(\S+)%", output)}
    for camera in ("top", "bottom", "left", "right"):
        assert all(fused > own for fused, own in zip(rows["BayesFusion"], rows[f"{camera} alone"], strict=True))
    assert min(rows["BayesFusion"][2], rows["BeliefFusion"][2]) > rows["product rule"][2]
    assert float(output.split()[-1]) < 1e-10


def test_training_through_the_fusion_lowers_its_loss():
    before, after = re.findall(r"log loss (\S+)", python(ROOT / "examples" / "train_through_fusion.py").stdout)
    assert float(after) < float(before)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_docs_print_what_they_show(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    assert not re.search(r"```python\n(?!>>>)", text), "Every Python example must be run."
    text = text.replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(examples).failed == 0


def test_the_commands_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = forest(60)
    cs.table(X).assign(species=y).to_csv("trees.csv", index=False)
    cs.table(X).to_csv("new.csv", index=False)
    walks, activity, walker = recorded(200, seed=0, length=50)
    walks.assign(activity=activity, walker=walker, when=range(200)).to_csv("walks.csv", index=False)
    for name, column, step in [("motion", walks["sway"], 1), ("pulse", walks["pulse"], 4), ("labels", activity, 2)]:
        header = "activity" if name == "labels" else name
        pd.DataFrame({"time": range(200), header: column})[::step].to_csv(f"{name}.csv", index=False)
    states = pd.DataFrame({"home": activity, "phone": walks["guess"], "door": walks["guess"].shift().bfill()})
    log = states.where(states != states.shift()).rename_axis(index="when", columns="entity").stack().dropna()
    log.rename("state").to_csv("history.csv")
    reference = np.linspace(15, 25, 60)
    thermometers = pd.DataFrame({name: np.random.default_rng(at).normal(reference) for at, name in enumerate("abc")})
    thermometers.to_csv("thermometers.csv", index=False)
    thermometers.assign(reference=reference).to_csv("lab.csv", index=False)
    for name, form in SPECIES.items():
        Path("leaves", name).mkdir(parents=True)
        for angle in range(0, 300, 100):
            Image.fromarray(leaf(angle, 120, **form)[0]).save(f"leaves/{name}/{angle}.png")
    Image.fromarray(leaf()[0]).save("new_leaf.png")
    lines = [
        line
        for page in PAGES
        for line in re.findall(r"^consilience (\w+ .*-.*|show .*)", page.read_text("utf-8"), re.M)
    ]
    commands = [line for line in dict.fromkeys(lines) if "--models" not in line and not line.startswith("demo")]
    assert len(commands) >= 7
    for command in commands:
        assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0, command


def test_the_picture_can_be_drawn_again(tmp_path):
    assert python(ROOT / "examples" / "explain_a_decision.py", tmp_path / "decision.png").returncode == 0
    assert (
        Image.open(tmp_path / "decision.png").convert("RGB").size
        == Image.open(ROOT / "docs/decision.png").convert("RGB").size
    )


def test_an_absent_extra_is_named():
    run = python("-c", "import sys; sys.modules['cv2'] = None; import consilience.detectors")
    assert 'pip install ".[vision]"' in run.stderr


def test_the_study_of_buonanno_runs(tmp_path):
    output = python(ROOT / "examples" / "buonanno_study.py", tmp_path).stdout
    assert float(re.search(r"\nall +(\S+)", output)[1]) > 0.8
    assert len(list(tmp_path.glob("*.png"))) == 5


def test_the_leaves_example(shared_data):
    output = python(ROOT / "examples" / "leaves.py", shared_data("leaves100")).stdout
    assert float(re.search(r"fused +(\S+)%", output)[1]) > 97


def test_the_leaves_example_says_what_it_lacks(tmp_path):
    run = python(ROOT / "examples" / "leaves.py", tmp_path)
    assert run.returncode == 2
    assert "neither data_Sha_64.txt nor shape.csv" in run.stderr


def test_the_services_example(shared_data, tmp_path):
    table = shared_data("league") / "rafdb.csv.gz"
    output = python(ROOT / "examples" / "services_on_a_budget.py", table, tmp_path / "curve.png").stdout
    assert float(re.search(r"budget 5: (\S+)%", output)[1]) > max(map(float, re.findall(r"alone: (\S+)%", output)))
