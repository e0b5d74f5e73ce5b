"""Photographs of leaves outdoors, of bark and of unknown classes, in Python and in the exported model."""

from functools import partial

import cv2
import numpy as np
import phone
from reporting import percent, table, timed
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold

from consilience import presets
from consilience.detectors import LeafReader

CONFIDENT = 0.9


def rejections(data):
    patterns = {"leaf_photos": "*/*.jpg", "bark": "*/*.jpg", "documents": "*.jpg", "document_photos": "*.jpg"}
    problems = {
        name: LeafReader(n_jobs=1).read(sorted((data / name).glob(own))).problems for name, own in patterns.items()
    }
    return table({"Rejected": {f"`{name}`": percent(own != "") for name, own in problems.items()}}, "%")


def folds_of(files, y):
    """Return each file's fold. The bark data set has its own folds, in its file names."""
    if files[0].name.startswith("b0_"):
        return np.array([int(file.name[1]) for file in files])
    folds = np.empty(len(y), dtype=int)
    for number, (_, test) in enumerate(StratifiedKFold(5, shuffle=True, random_state=0).split(y, y)):
        folds[test] = number
    return folds


def accuracy(model, X, y, folds):
    """Score the most probable class, whether or not its row is rejected."""
    right, rejected = [], []
    for test in folds == np.arange(5)[:, None]:
        fusion = clone(model).fit(X[~test], y[~test])
        alone = fusion.classes_[fusion.source_probabilities(X[test]).to_numpy().argmax(axis=2)]
        right.append(np.column_stack([fusion.predict(X[test]), alone]) == y[test, None])
        rejected.extend(~fusion.infer(X[test])["recognised"].to_numpy())
    fused, *alone = np.vstack(right).mean(axis=0)
    embedded = np.char.endswith(list(model.sources), "embedding")
    shares = {"Fused": fused, "Best embedding": max(np.compress(embedded, alone))}
    shares |= {"Best descriptor": max(np.compress(~embedded, alone)), "Rejected": rejected}
    return {name: percent(share) for name, share in shares.items()}


def unseen_species(model, X, y, folds, others):
    """Leave out each third of the species in turn, and cross-validate on the rest."""
    species, marks = np.random.default_rng(0).permutation(np.unique(y)), {}
    for third, fold in np.ndindex(3, 5):
        unseen = np.isin(y, species[third::3])
        train, test = ~unseen & (folds != fold), ~unseen & (folds == fold)
        fusion = clone(model).fit(X[train], y[train])
        result = fusion.infer(X)
        named, confident = result["recognised"].to_numpy(), result["probability"].to_numpy().max(axis=1) > CONFIDENT
        for name, own in {
            "Known: rejected": ~named[test],
            "Known: confidence over 0.9": (named & confident)[test],
            "Unseen: rejected": ~named[unseen],
            "Unseen: confidence over 0.9": (named & confident)[unseen],
            "Documents: rejected": ~fusion.infer(others)["recognised"].to_numpy(),
        }.items():
            marks.setdefault(name, []).extend(own)
    return {name: percent(own) for name, own in marks.items()}


def plants(data):
    scores, unseen, read, exports = {}, {}, {}, {}
    documents = sorted((data / "documents").glob("*.jpg"))
    for name, organ in [("leaf_photos", "leaf"), ("bark", "bark")]:
        files, (reader, model) = sorted((data / name).glob("*/*.jpg")), presets.plants([organ], n_jobs=1)
        y = np.array([file.parent.name for file in files])
        # The first image loads the network.
        reader.read(files[:1])
        (X, _), seconds = timed(reader.read, files)
        folds = folds_of(files, y)
        read[organ] = X, y, folds
        exports[f"`{name}`"] = partial(phone.measure, model, organ, files, X, y, folds, documents[::3])
        scores[f"`{name}`"] = accuracy(model, X, y, folds) | {"Seconds": f"{seconds / len(files):.2f}"}
        others = reader.transform(documents[::5])
        unseen[f"`{name}`"] = unseen_species(model, X, y, folds, others)
    # Both sets have 15 pictures of each species, in order, so the first rows of bark pair off with the leaves.
    (leaves, y, _), (bark, _, folds) = read.values()
    both = leaves.join(bark)
    scores["Paired"] = accuracy(presets.plants().fusion, both, y, folds[: len(y)])
    yield "plants", table(scores, "%")
    yield "unseen species", table(unseen, "%")
    yield "phone", table({name: measure() for name, measure in exports.items()}, "%")


def tables(data):
    cv2.setNumThreads(1)
    yield "not leaves", rejections(data)
    yield from plants(data)
