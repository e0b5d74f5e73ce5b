"""A demonstration that needs no download: four cameras, each of which sees part of a handwritten digit."""

from pathlib import Path

import numpy as np
import xarray as xr
from rich.console import Console
from rich.table import Column, Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import consilience as cs
from consilience.core.numerics import Floats
from consilience.experiments import report
from consilience.experiments.folds import replaced

# Which rows and columns of the 8 x 8 image each camera sees. Neighbours overlap, so they partly repeat each other.
VIEWS = {"top": np.s_[:, :4, :], "bottom": np.s_[:, 4:, :], "left": np.s_[:, :, :4], "right": np.s_[:, :, 4:]}
# Two more services read the left camera, so its evidence arrives three times.
SOURCES = {name: name for name in VIEWS} | {"left 2": "left", "left 3": "left"}
CHECKED_ROWS = 10

Views = dict[str, Floats]


def run(console: Console) -> None:
    digits = load_digits()
    train, test, y_train, y_test = train_test_split(
        digits.images, digits.target, test_size=0.4, stratify=digits.target, random_state=0
    )
    with console.status("Fitting"):
        fusion = cs.BayesFusion()
        # Of the belief engine's rules, this one is quick enough to need no compiling.
        models = {
            "product rule": cs.BayesFusion.naive(),
            "BeliefFusion": cs.BeliefFusion(rule="dempster_contour"),
            "BayesFusion": fusion,
        }
        for model in models.values():
            model.fit(_views(train), y_train)
        alone = {f"{name} alone": (fusion, [name]) for name in VIEWS}
        contestants = alone | {label: (model, list(SOURCES)) for label, model in models.items()}

        rng = np.random.default_rng(0)
        clean, failed = _views(test), rng.choice(list(VIEWS), len(test))
        marked = {name: failed == camera for name, camera in SOURCES.items()}
        missing, wrong = (replaced(clean, marked, others) for others in (None, _views(rng.permutation(test))))
        accuracy = _table("", "clean", "one missing", "one wrong", "confidently wrong")
        for label, (model, names) in contestants.items():
            answers = [model.predict_proba({name: views[name] for name in names}) for views in (clean, missing, wrong)]
            scores, probability = [np.mean(answer.argmax(axis=1) == y_test) for answer in answers], answers[-1]
            misled = (probability.max(axis=1) > 0.99) & (probability.argmax(axis=1) != y_test)
            accuracy.add_row(label, *(f"{score:.1%}" for score in [*scores, misled.mean()]))
        result = fusion.infer(wrong)
        error = cs.cross_check(fusion, {name: view[:CHECKED_ROWS] for name, view in wrong.items()})["max_error"].item()

    console.print(f"Four cameras each see half of a handwritten digit ({len(test)} test rows).")
    console.print("Three sources repeat the left camera, and the fusion is not told that.")
    console.print("In each test row, one camera at random goes missing, or is shown another digit.\n")
    console.print(accuracy)
    console.print("\nThe last column counts wrong answers of over 99% confidence, with one camera wrong.")
    row = int(result["fault"].max("source").to_numpy().argmax())
    console.print(f"\nTest row {row} is a {y_test[row]}, and the {failed[row]} camera saw another digit.")
    said = [fusion.predict({name: view[[row]]})[0] for name, view in wrong.items()]
    _explain(console, result.isel(sample=row), said, fusion.nu_)
    console.print(f"\nLargest difference from pgmpy's exact inference on {CHECKED_ROWS} rows: {error:.1e}")


def write_report(folder: Path, console: Console) -> None:
    digits = load_digits()
    with console.status("Cross-validating") as status:
        report.evaluate(_views(digits.images), digits.target, folder, progress=status.update)
    console.print(f"The report is {folder / report.OUTPUTS[1]}.", markup=False)


def _views(images: Floats) -> Views:
    return {name: images[VIEWS[camera]].reshape(len(images), -1) for name, camera in SOURCES.items()}


def _table(first: str, *headers: str) -> Table:
    return Table(first, *(Column(header, justify="right") for header in headers), box=None)


def _explain(console: Console, answer: xr.Dataset, said: list[int], nu: Floats) -> None:
    console.print(
        f"The fusion decides {answer['decision'].item()} with probability {answer['probability'].max().item():.3f}; "
        f"the conflict is {answer['conflict'].item():.2f}.\n"
    )
    table = _table("source", "reports", "exponent", "support (log odds)", "fault (probability)")
    for name, digit, weight, support, fault in zip(
        SOURCES, said, nu, answer["support"].values, answer["fault"].values, strict=True
    ):
        table.add_row(name, str(digit), f"{weight:.2f}", f"{support:+.2f}", f"{fault:.3f}")
    console.print(table)
