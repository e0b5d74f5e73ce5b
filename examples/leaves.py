"""Fuse the shape, margin and texture of leaves from 100 species.

    python examples/leaves.py FOLDER

The data is "One-hundred plant species leaves", data set 241 of the UCI Machine Learning Repository (CC BY 4.0):
https://archive.ics.uci.edu/dataset/241. It was made and labelled by James Cope, Thibaut Beghin, Paolo Remagnino and
Sarah Barman, with descriptors by Cope, Charles Mallah and James Orwell.

FOLDER holds either the published data_Sha_64.txt, data_Mar_64.txt and data_Tex_64.txt, or shape.csv, margin.csv and
texture.csv (gzipped or not) with the columns id, label and then the features.
"""

import argparse
from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split

import consilience as cs

VIEWS = ["shape", "margin", "texture"]


def read_view(folder: Path, view: str) -> pd.DataFrame:
    """Return the `label` and the features of each leaf, indexed by an id."""
    published = folder / f"data_{view[:3].title()}_64.txt"
    if published.exists():
        # The published files have no ids, list the species in different orders, and texture lacks one leaf.
        table = pd.read_csv(published, header=None).rename(columns={0: "label"})
        return table.set_index(table["label"] + "_" + table.groupby("label").cumcount(ascending=False).astype(str))
    for path in sorted(folder.glob(f"{view}.csv*")):
        table = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig").dropna(how="all")
        table.columns = table.columns.str.strip().str.lower()
        if not {"id", "label"} <= set(table):
            raise ValueError(f"The first line of {path} must name the columns id and label.")
        return table.set_index("id")
    raise ValueError(f"{folder} holds neither {published.name} nor {view}.csv. See --help for where to get the data.")


def read_leaves(folder: Path) -> tuple[pd.DataFrame, pd.Series]:
    views = {view: read_view(folder, view) for view in VIEWS}
    labels = [table.pop("label") for table in views.values()]
    # Rows are joined by id, and a leaf that one view lacks is missing there.
    X = cs.table(views)
    return X, pd.concat(labels).groupby(level=0).first().reindex(X.index)


def main(folder: Path) -> None:
    X, y = read_leaves(folder)
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.25, stratify=y, random_state=0)

    fusion = cs.BayesFusion({view: cs.Features() for view in VIEWS}).fit(X_train, y_train)
    print(fusion.summary().to_pandas().round(3), end="\n\n")
    for view in VIEWS:
        own = X_test.filter(regex=rf"^{view}\.")
        without = X_test.drop(columns=own.columns)
        print(f"{view:<8} alone {fusion.score(own, y_test):.1%}   without it {fusion.score(without, y_test):.1%}")
    print(f"fused    {fusion.score(X_test, y_test):.1%}\n")
    print(f"The likeliest species for {X_test.index[0]}:")
    print(fusion.top(X_test.iloc[:1], 3).isel(sample=0, drop=True).to_pandas().round(4))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    try:
        main(parser.parse_args().folder)
    except ValueError as error:
        parser.error(str(error))
