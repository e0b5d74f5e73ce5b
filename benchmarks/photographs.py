"""Phone pictures: documents in hand, leaves outdoors, bark, and things of no known class."""

import sys
import time
import warnings
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from reporting import table
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold

from consilience import presets
from consilience.detectors import DocumentReader, ImageError, LeafReader

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from pictures import overlap

SURE = 0.9


def percent(marks):
    return f"{100 * np.mean(marks):.1f}"


def timed(reader, images):
    """Return the findings, and the processor's seconds an image."""
    reader.read(images[:1])
    start = time.process_time()
    return reader.read(images), f"{(time.process_time() - start) / len(images):.2f}"


def documents(data):
    reader = DocumentReader(models=data / "models", n_jobs=1)
    scans, frames = (pd.read_csv(data / name / "manifest.csv") for name in ("documents", "document_photos"))
    sides = scans[["front", "back"]].map((data / "documents").joinpath, na_action="ignore")
    fusion = presets.documents().fusion.fit(reader.transform(sides), scans["label"], groups=scans["group"])
    files, overlaps = [data / "document_photos" / name for name in frames["front"]], []
    for file, truth in zip(files, frames.filter(regex=r"^[xy]\d").to_numpy().reshape(-1, 4, 2), strict=True):
        try:
            overlaps.append(overlap(reader.detect(file).corners, truth))
        except ImageError:
            overlaps.append(0)
    (X, problems), seconds = timed(reader, files)
    found, sure = problems == "", fusion.predict_proba(X).max(axis=1) > SURE
    right = fusion.predict(X) == frames["label"]
    cells = {"Overlap of 0.8 or more": np.array(overlaps) >= 0.8, "No page": ~found, "Right": right & found}
    cells["Wrong at over 0.9"] = found & sure & ~right
    return table({"Frames": {name: percent(marks) for name, marks in cells.items()} | {"Seconds": seconds}}, "%")


def refusals(data):
    patterns = {"leaf_photos": "*/*.jpg", "bark": "*/*.jpg", "documents": "*.jpg", "document_photos": "*.jpg"}
    problems = {name: LeafReader().read(sorted((data / name).glob(own))).problems for name, own in patterns.items()}
    return table({"Refused": {f"`{name}`": percent(own != "") for name, own in problems.items()}}, "%")


def folds_of(files, y):
    """Bark has its own folds, in the names of its files."""
    if files[0].name.startswith("b0_"):
        return np.array([int(file.name[1]) for file in files])
    folds = np.empty(len(y), dtype=int)
    for number, (_, test) in enumerate(StratifiedKFold(5, shuffle=True, random_state=0).split(y, y)):
        folds[test] = number
    return folds


def accuracy(model, X, y, folds):
    """The top answer counts, whether or not its row is refused."""
    right, refused = [], []
    for test in folds == np.arange(5)[:, None]:
        fusion = clone(model).fit(X[~test], y[~test])
        alone = fusion.classes_[fusion.source_probabilities(X[test]).to_numpy().argmax(axis=2)]
        right.append(np.column_stack([fusion.predict(X[test]), alone]) == y[test, None])
        refused.extend(~fusion.infer(X[test])["recognised"].to_numpy())
    fused, *alone = np.vstack(right).mean(axis=0)
    embedded = np.char.endswith(list(model.sources), "embedding")
    shares = {"Fused": fused, "Best embedding": max(np.compress(embedded, alone))}
    shares |= {"Best descriptor": max(np.compress(~embedded, alone)), "Refused": refused}
    return {name: percent(share) for name, share in shares.items()}


def unseen_species(model, X, y, folds, others):
    """Leave out each third of the species in turn, with each fold of the rest."""
    species, marks = np.random.default_rng(0).permutation(np.unique(y)), {}
    for third, fold in np.ndindex(3, 5):
        unseen = np.isin(y, species[third::3])
        train, test = ~unseen & (folds != fold), ~unseen & (folds == fold)
        fusion = clone(model).fit(X[train], y[train])
        result = fusion.infer(X)
        named, sure = result["recognised"].to_numpy(), result["probability"].to_numpy().max(axis=1) > SURE
        for name, own in {
            "Known: refused": ~named[test],
            "Known: over 0.9": (named & sure)[test],
            "Unseen: refused": ~named[unseen],
            "Unseen: over 0.9": (named & sure)[unseen],
            "Documents: refused": ~fusion.infer(others)["recognised"].to_numpy(),
        }.items():
            marks.setdefault(name, []).extend(own)
    return {name: percent(own) for name, own in marks.items()}


def plants(data):
    scores, unseen, read = {}, {}, {}
    for name, organ in [("leaf_photos", "leaf"), ("bark", "bark")]:
        files, (reader, model) = sorted((data / name).glob("*/*.jpg")), presets.plants([organ], n_jobs=1)
        y = np.array([file.parent.name for file in files])
        ((X, _), seconds), folds = timed(reader, files), folds_of(files, y)
        read[organ] = X, y, folds
        scores[f"`{name}`"] = accuracy(model, X, y, folds) | {"Seconds": seconds}
        others = reader.transform(sorted((data / "documents").glob("*.jpg"))[::5])
        unseen[f"`{name}`"] = unseen_species(model, X, y, folds, others)
    # Both sets have 15 pictures of each species, in order, so the first rows of bark pair off with the leaves.
    (leaves, y, _), (bark, _, folds) = read.values()
    both = leaves.join(bark)
    scores["Paired"] = accuracy(presets.plants().fusion, both, y, folds[: len(y)])
    return {"plants": table(scores, "%"), "unseen species": table(unseen, "%")}


def tables(data):
    warnings.filterwarnings("ignore", "Nothing can be learned|.*unlike every training picture|.*lacks some features")
    cv2.setNumThreads(1)
    return {"document photographs": documents(data), "not leaves": refusals(data), **plants(data)}
