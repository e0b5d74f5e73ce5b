"""A hierarchy of classes, such as species within families."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from consilience.core.numerics import Array, Booleans, Floats, Integers, draw_columns
from consilience.core.records import stored
from consilience.core.states import state_array
from consilience.core.wording import listing, show


@stored(levels="levels", ancestors="levels classes", classes="classes")
@dataclass(frozen=True, eq=False)
class Hierarchy:
    """The finest `classes`, and their (levels, classes) `ancestors` at the coarser `levels`, the coarsest first.

    A branch that is shorter than the others repeats its class in the levels that it lacks.
    """

    levels: tuple[str, ...]
    ancestors: Array
    classes: Array

    @classmethod
    def of(cls, classes: Any) -> Self | None:
        """Read a nested mapping, or a table with a column for each level. Return None for a plain list of classes."""
        if isinstance(classes, Mapping):
            paths = list(_paths(classes))
            depth = max(map(len, paths), default=0)
            rows = [path + path[-1:] * (depth - len(path)) for path in paths]
            table = pd.DataFrame(rows, columns=[f"level_{level + 1}" for level in range(depth)], dtype=object)
        elif isinstance(classes, pd.DataFrame):
            # The columns may be in any order, so sort them by their number of names. A missing value ends a branch
            # early.
            table = classes.astype(object).dropna(how="all").dropna(how="all", axis=1).drop_duplicates()
            table = table.iloc[:, np.argsort((table.nunique() + table.isna().sum()).to_numpy(), kind="stable")]
            table = table.T.ffill().bfill().T.drop_duplicates()
        else:
            return classes if isinstance(classes, cls) else None
        if min(table.shape) < 2:
            raise ValueError("A hierarchy needs two levels and two classes, as in {'tree': ['oak', 'elm']}.")
        for coarser, finer in pairwise(table.to_numpy().T):
            parents = pd.Series(coarser).groupby(finer, sort=False).unique()
            for name, own in parents[parents.map(len) > 1].items():
                raise ValueError(
                    f"The hierarchy has {show(name)} under {listing(own)}. Put it under one of them. "
                    "A table may have no other columns than its levels."
                )
        if table.iloc[:, -1].duplicated().any():
            raise ValueError("The hierarchy lists a class twice. List each once.")
        hierarchy = cls(tuple(map(str, table.columns[:-1])), table.to_numpy().T[:-1], state_array(table.iloc[:, -1]))
        for name, members in hierarchy._named_sets():
            if not np.array_equal(members, hierarchy.covers([name])[:, 0]):
                raise ValueError(f"The hierarchy uses {show(name)} for two different sets of classes. Rename one.")
        return hierarchy

    def _named_sets(self) -> Iterator[tuple[Any, Booleans]]:
        """Yield each name with the classes under it, the coarsest first."""
        for level in [*self.ancestors, self.classes.astype(object)]:
            yield from ((name, level == name) for name in pd.unique(level))

    @cached_property
    def _members(self) -> dict[Any, Booleans]:
        return dict(self._named_sets())

    @cached_property
    def coarse_names(self) -> list[Any]:
        classes = set(self.classes.tolist())
        return [name for name in self._members if name not in classes]

    def covers(self, names: Iterable[Any]) -> Booleans:
        """Mark the (classes, names) pairs in which the class is the named one, or lies under it."""
        nothing = np.zeros(len(self.classes), dtype=bool)
        return np.reshape([self._members.get(name, nothing) for name in names], (-1, len(nothing))).T

    def finest_cover(self, names: Sequence[Any]) -> Integers:
        """Return, for each class, the position of the finest of the `names` that covers it, or `len(names)`."""
        covers = self.covers(names)
        sizes = np.where(covers, covers.sum(axis=0), np.inf)
        return np.where(covers.any(axis=1), sizes.argmin(axis=1), len(names))

    def tables(self) -> Iterator[tuple[str, list[Any], Floats]]:
        """Yield each level from the finest up, with its names and its (classes, names) membership table."""
        for level, ancestors in zip(self.levels[::-1], self.ancestors[::-1], strict=True):
            names = pd.unique(ancestors).tolist()
            yield level, names, self.covers(names).astype(float)

    def is_coarse(self, labels: Array) -> Booleans:
        return pd.Series(labels, dtype=object).isin(self.coarse_names).to_numpy()

    def refined(self, labels: Array, probability: Floats, rng: np.random.Generator) -> Array:
        """Replace each coarse label by one of the classes under it, drawn according to the row's `probability`."""
        rows = np.flatnonzero(self.is_coarse(labels))
        drawn = draw_columns(self.covers(labels[rows]).T * (probability[rows] + 1e-12), rng)
        labels = labels.astype(object)
        labels[rows] = self.classes.astype(object)[drawn]
        return labels


def _paths(branch: Any) -> Iterator[tuple[Any, ...]]:
    """Yield the names from the top of a nested mapping down to each class."""
    if isinstance(branch, Mapping):
        for name, below in branch.items():
            yield from [(name, *path) for path in _paths(below)] or [(name,)]
    elif isinstance(branch, Iterable) and not isinstance(branch, str):
        for item in sorted(branch, key=str) if isinstance(branch, set | frozenset) else branch:
            yield from _paths(item)
    elif branch is not None:
        yield (branch.item() if isinstance(branch, np.generic) else branch,)
