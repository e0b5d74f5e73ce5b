"""A record of what reading a table changed, skipped or found ambiguous."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from consilience.core.wording import counted, listing

_MOST_SHOWN = 8


def _first_few(parts: Sequence[str], separator: str) -> str:
    rest = [f"and {len(parts) - _MOST_SHOWN:,} more"] if len(parts) > _MOST_SHOWN else []
    return separator.join([*parts[:_MOST_SHOWN], *rest])


class Journal:
    """Accumulates over all chunks of a file, so that each finding is reported once with its total count."""

    def __init__(self) -> None:
        self._cells: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        self._skipped: dict[str, tuple[int, object]] = {}
        self._remarks: dict[str, None] = {}
        self._problems: dict[str, None] = {}

    def changed(self, heading: str, what: str, column: str, cells: int) -> None:
        """Count some cells of a column that were not taken as they are written."""
        self._cells[heading][what][column] += int(cells)

    def skipped(self, reason: str, rows: Sequence[object]) -> None:
        if len(rows):
            count, first = self._skipped.get(reason, (0, rows[0]))
            self._skipped[reason] = count + len(rows), first

    def remark(self, sentence: str) -> None:
        self._remarks[sentence] = None

    def problem(self, sentence: str) -> None:
        """Record something that the user must resolve. Reading continues until `stop_at_problems`, to find them all."""
        self._problems[sentence] = None

    def stop_at_problems(self, where: str) -> None:
        problems = list(self._problems)
        if len(problems) > 1:
            numbered = [f"({number}) {problem}" for number, problem in enumerate(problems, 1)]
            raise ValueError(f"{where} has {len(problems)} problems. {_first_few(numbered, ' ')}")
        if problems:
            raise ValueError(f"{where}: {problems[0]}")

    def lines(self) -> list[str]:
        lines = list(self._remarks)
        if self._skipped:
            parts = [
                f"{counted(count, 'row')} {reason} ({'row' if count == 1 else 'first: row'} {first})"
                for reason, (count, first) in self._skipped.items()
            ]
            lines.append(f"Skipped {'; '.join(parts)}.")
        for heading, changes in self._cells.items():
            ordered = sorted(changes.items(), key=lambda change: (-change[1].total(), change[0]))
            parts = [f"{what} in {counted(cells.total(), 'cell')} of {listing(cells, 4)}" for what, cells in ordered]
            lines.append(f"{heading}: {_first_few(parts, '; ')}.")
        return lines
