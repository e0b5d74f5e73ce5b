"""What the commands do differently when the target is a number."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import xarray as xr

from consilience.commands.deciding import coverage_of
from consilience.commands.options import Answering, Images, Learning
from consilience.models.number import NumberFusion
from consilience.tables.answers import estimates
from consilience.tables.layouts import Request
from consilience.tables.streaming import NewRows

_COVERAGE = 0.9
# The options that apply to a numeric target. Any other option in these groups is refused.
_APPLICABLE = {
    Learning: ("target", "group", "weight", "engine", "model"),
    Answering: ("output", "carry", "coverage"),
    Images: (),
}


def estimated(fusion: NumberFusion, chunks: Iterator[NewRows], answering: Answering) -> Iterator[xr.Dataset]:
    coverage, done = coverage_of(answering) or _COVERAGE, 0
    for rows in chunks:
        result = estimates(fusion, rows, done, coverage)
        done += result.sizes["sample"]
        yield result


def require_suitable(request: Request, *groups: Learning | Answering | Images, **others: Any) -> None:
    """Refuse the options that concern classes, images or time, and any of the `others` that is set."""
    if request.sequence or request.time:
        raise ValueError(
            "A number is estimated row by row. Leave out --sequence and --time. To follow one through time, a Kalman "
            "filter is the better tool."
        )
    given = {name: value for name, value in others.items() if value}
    for group in groups:
        for field in fields(group):
            value = getattr(group, field.name)
            if field.name not in _APPLICABLE[type(group)] and value != field.default:
                given[field.name] = value
    if given:
        options = [f"--{'no-' * (value is False)}{name.replace('_', '-')}" for name, value in given.items()]
        raise ValueError(f"This model estimates a number, so leave out {' and '.join(options)}.")
