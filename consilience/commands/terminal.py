"""What a command prints: progress, then its grouped warnings, and finally its output or a one-line error."""

import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import typer
from rich.console import Console

from consilience.commands.rewording import reworded

TRACEBACK_VARIABLE = "CONSILIENCE_TRACEBACK"
_USERS_ERRORS = MemoryError, ModuleNotFoundError, OSError, ValueError
_QUOTED = r"""(?<!\w)'[^']*'|"[^"]*\""""
_ROWS = re.compile(r"(\d[\d,]*) rows?(?= \(first)")
# Among warnings that differ only in their source, the first few are printed in full and further ones only by name.
_MOST_ALIKE, _MOST_NAMED = 2, 20
# A file or pipe has no width, so the names in a printed table need not be broken across lines there.
_FILE_WIDTH = 1000


def _topic_of(text: str) -> str:
    """Return a key that is equal for warnings of one kind: their text without names, numbers or plurals."""
    blanked = re.sub(rf"{_QUOTED}|-?\d+(?:[.,]\d+)*", "#", text)
    return re.sub(r"(#(, | and )?)+( ?more)?|(?<=row)s", "", blanked)


class Terminal:
    """A command's output. `progress` prints at once, while `say` waits until after the warnings."""

    def __init__(self) -> None:
        plain: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
        self.out, self.progress = Console(**plain), Console(stderr=True, **plain)
        if not self.out.is_terminal:
            self.out.width = _FILE_WIDTH
        #: How to merge the row counts of a repeated warning: keep the first, add them over the chunks of a file,
        #: or omit them, since they mean nothing across cross-validation folds.
        self.warned_rows: Literal["first", "added", "omitted"] = "first"
        self._said: list[tuple[Console, Any]] = []
        self._warnings: dict[str, dict[str, str]] = {}

    def say(self, *parts: Any, aside: bool = False) -> None:
        """Queue some output. With `aside` it goes to standard error, since standard output may hold the answers."""
        self._said += [(self.progress if aside else self.out, part) for part in parts]

    @contextmanager
    def steps(self, first: str) -> Iterator[Callable[[str], None]]:
        """Show the current step of a long job: as a spinner in a terminal, and otherwise as one line for each step."""
        with self.progress.status(first) as status:
            yield status.update if self.progress.is_terminal else self.progress.print

    def warn(self, message: Any, *_: Any, **__: Any) -> None:
        """Record a warning, merged with any repeat of it. This stands in for `warnings.showwarning`."""
        text = reworded(message)
        if self.warned_rows == "omitted":
            text = re.sub(rf"{_ROWS.pattern} \(first: [^)]*\)", "some held-out rows", text)
        topic, subject = _topic_of(text), next(iter(re.findall(_QUOTED, text)), "")
        earlier = self._warnings.setdefault(topic, {}).get(subject)
        if earlier is None:
            self._warnings[topic][subject] = text
        elif self.warned_rows == "added" and (old := _ROWS.search(earlier)) and (new := _ROWS.search(text)):
            total = sum(int(match[1].replace(",", "")) for match in (old, new))
            self._warnings[topic][subject] = _ROWS.sub(f"{total:,} rows", earlier, count=1)

    def print_warnings(self) -> None:
        for alike in self._warnings.values():
            lines, others = list(alike.values())[:_MOST_ALIKE], list(alike)[_MOST_ALIKE:]
            if others:
                more = f" and {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
                lines[-1] += f" Likewise for {', '.join(others[:_MOST_NAMED])}{more}."
            for line in lines:
                self.progress.print(f"Warning: {line}")

    def print_answer(self) -> None:
        for console, part in self._said:
            console.print(part)


@contextmanager
def terminal() -> Iterator[Terminal]:
    """Run a command, and print any error on one line. Errors in the input are told apart from bugs."""
    from consilience.models.shift.batches import ShiftWarning

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class may have a name that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    own = Terminal()
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        # `predict` checks the table for shift itself, and the corrupted rows of an evaluation are shifted on purpose.
        warnings.simplefilter("ignore", ShiftWarning)
        warnings.showwarning = own.warn
        try:
            yield own
        except BrokenPipeError:
            raise
        except Exception as error:
            if os.environ.get(TRACEBACK_VARIABLE):
                raise
            text = reworded(error)
            if not isinstance(error, _USERS_ERRORS):
                text = (
                    f"consilience itself failed ({type(error).__name__}: {text}). That is a bug, and no fault of your "
                    f"input. For the traceback to report, run it again with {TRACEBACK_VARIABLE}=1 in the environment."
                )
            own.progress.print(f"Error: {text or type(error).__name__}")
            raise typer.Exit(1) from None
    own.print_warnings()
    own.print_answer()
