"""The tables of raters that the commands print."""

from typing import Any

import pandas as pd

from consilience.models.crowds.description import MAX_TABLE_ENTRIES
from consilience.models.crowds.roster import rater_sources
from consilience.models.fusion import Fusion

_SHOWN_RATERS, _SHOWN_SHARES, _SHOWN_CLASSES = 20, 20, 6


def rater_tables(fusion: Fusion) -> list[str | pd.DataFrame]:
    """Describe the most active raters, if the fusion has any and their confusion matrices fit in memory."""
    count = sum(map(len, rater_sources(fusion.model_, fusion.training_).values()))
    if not 0 < count * len(fusion.classes_) ** 2 <= MAX_TABLE_ENTRIES:
        return []
    raters, classes = fusion.raters(), fusion.classes_.tolist()
    busiest = raters["answers"].to_series().reset_index(drop=True).nlargest(_SHOWN_RATERS).index.sort_values()
    shown = raters.isel(rater=busiest)
    table = pd.DataFrame({name: shown[name].to_numpy() for name in ("rater", "answers", "accuracy")})
    shares = [f"{label} {share:.1%}" for label, share in zip(classes, raters["prevalence"].to_numpy(), strict=True)]
    if len(shares) > _SHOWN_SHARES:
        shares = [*shares[:_SHOWN_SHARES], "..."]
    parts: list[Any] = [f"Prevalence: {', '.join(shares)}.", ""]
    if len(classes) == 2:
        table = table.assign(**{name: shown[name].to_numpy()[:, 1] for name in ("sensitivity", "specificity")})
        parts += [
            table,
            f"sensitivity, specificity: how often it says {classes[1]} when that is true, and not when it is not",
        ]
    elif len(classes) <= _SHOWN_CLASSES:
        rows = pd.MultiIndex.from_product([table["rater"], classes], names=["rater", "class"]).to_frame(index=False)
        rows = rows.assign(**{name: shown[name].to_numpy().ravel() for name in ("sensitivity", "specificity")})
        said = pd.DataFrame(
            shown["confusion"].to_numpy().reshape(len(rows), -1), columns=[f"says {c}" for c in classes]
        )
        parts += [
            table,
            "",
            rows.join(said),
            "sensitivity, specificity: how often it names a class when that is true, and not when it is not",
        ]
    else:
        means = {name: shown[name].to_numpy().mean(axis=1) for name in ("sensitivity", "specificity")}
        parts += [table.assign(**means), "sensitivity, specificity: their means over the classes"]
    if len(table) < raters.sizes["rater"]:
        parts.append(
            f"These are the {len(table)} busiest of {raters.sizes['rater']:,} raters. `evaluate` lists them all."
        )
    return [*parts, ""]
