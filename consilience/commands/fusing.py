"""The command `fuse`."""

import warnings

from consilience.commands import numbers, prediction, training
from consilience.commands.declarations import request_of
from consilience.commands.options import Answering, Images, Learning, Reading
from consilience.commands.over_time import FAILED
from consilience.commands.showing import description
from consilience.commands.terminal import Terminal
from consilience.models.crowds.prevalence import in_words
from consilience.models.fusion import Fusion


def fuse(reading: Reading, plan: Learning, answering: Answering, screen: Terminal) -> None:
    request, outputs = request_of(reading), [answering.output] if answering.output else []
    prediction.check_output(answering.output, request.paths)
    table, fusion = training.read(request, plan, Images(), outputs, screen.progress)
    if not isinstance(fusion, Fusion):
        numbers.require_suitable(request, answering)
    training.fitted(fusion, table, screen.progress)
    lines = [*training.reading_summary(table, request), *description(fusion)]
    if table.y is not None and table.y.count():
        lines.append("The answers for labelled rows are optimistic; `consilience evaluate` holds those rows out.")
    if isinstance(fusion, Fusion):
        # The sentence itself explains any missing bounds, and fitting has given the other warnings.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            lines.append(in_words(fusion.prevalence(table.X, table.y, sample_weight=table.weights)))
    # The table is read again as `predict` reads it, so that every input row has an output row.
    again = request_of(reading)
    written = prediction.deliver(prediction.of_table(fusion, again, answering, screen), answering.output)
    lines += [line for line in again.journal.lines() if line.startswith(FAILED)] + written
    screen.say(*lines, aside=answering.output is None)
