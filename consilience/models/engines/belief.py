"""The belief-function engine."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.chunks import for_chunks
from consilience.core.numerics import Booleans, Floats, Integers
from consilience.evidence.decision import ranking
from consilience.evidence.options import Rule
from consilience.evidence.pipeline import TOTAL_CONFLICT
from consilience.evidence.tuples import BELIEF, PIGNISTIC, PLAUSIBILITY
from consilience.models.engines.base import Engine
from consilience.models.engines.result import Result
from consilience.models.model import FittedModel
from consilience.models.trust.corrections import MassInputs
from consilience.models.trust.messages import Messages


class BeliefEngine(Engine):
    def __init__(self, model: FittedModel) -> None:
        assert model.belief is not None
        self.model = model
        self.rule = model.belief

    def probabilities(self, batch: Batch, present: Booleans | None = None) -> Floats:
        out = np.empty((batch.rows, len(self.model.classes)))

        def keep(rows: slice, inputs: MassInputs, fused: Floats, probability: Floats, conflict: Booleans) -> None:
            out[rows] = probability
            if present is not None:
                present[:, rows] = inputs.sent.present.T

        self._run(batch, 1, keep)
        return out

    def ranked(self, batch: Batch, n: int) -> tuple[Floats, Integers]:
        classes = len(self.model.classes)
        out, best = np.empty((batch.rows, classes)), np.empty((batch.rows, min(n, classes)), dtype=np.intp)

        def keep(rows: slice, inputs: MassInputs, fused: Floats, probability: Floats, conflict: Booleans) -> None:
            out[rows] = probability
            best[rows] = _ranking(probability, inputs)[:, :n]

        self._run(batch, 1, keep)
        return out, best

    def infer(self, batch: Batch) -> xr.Dataset:
        result = Result(batch, self.model)
        in_conflict = np.empty(batch.rows, dtype=bool)
        belief, plausibility, pignistic = np.empty((3, *result.probability.shape))

        def keep(rows: slice, inputs: MassInputs, fused: Floats, probability: Floats, conflict: Booleans) -> None:
            result.probability[rows], in_conflict[rows] = probability, conflict
            belief[rows], plausibility[rows] = fused[:, BELIEF], fused[:, PLAUSIBILITY]
            pignistic[rows] = fused[:, PIGNISTIC]
            result.explain(rows, inputs.sent, _ranking(probability, inputs))

        self._run(batch, 3, keep)
        added = {"belief": belief, "plausibility": plausibility, "pignistic": pignistic}
        variables = {name: (("sample", "label"), values) for name, values in added.items()}
        dataset = result.dataset({**variables, "total_conflict": ("sample", in_conflict)})
        return dataset.assign_attrs(rule=self.rule.pipeline.rule_name)

    def _run(
        self, batch: Batch, channels: int, keep: Callable[[slice, MassInputs, Floats, Floats, Booleans], None]
    ) -> None:
        """Fuse a chunk at a time, and hand each to `keep`."""
        model, pipeline = self.model, self.rule.pipeline

        def work(rows: slice) -> None:
            reports = model.reports(batch, rows)
            messages = Messages(model.parameters, reports)
            inputs = self.rule.inputs(messages, reports.present)
            fused, conflict = pipeline.run(inputs.probabilities, inputs.sent.present, inputs.reliability, channels)
            fused[conflict | ~inputs.sent.present.any(axis=1), PIGNISTIC] = model.prior
            batch.ledger.note(None, TOTAL_CONFLICT, conflict, rows.start)
            answer = self.rule.answer(fused[:, PIGNISTIC], model.parameters, reports, inputs.sent.present.T & ~conflict)
            keep(rows, inputs, fused, answer, conflict)

        threaded = isinstance(pipeline.rule, Rule) and model.is_threadsafe(batch)
        for_chunks(work, batch.rows, 4 * len(model.sources) * len(model.classes), threaded=threaded)


def _ranking(probability: Floats, inputs: MassInputs) -> Integers:
    """Rank the classes. Summation leaves many tied, and the sources' mean probability breaks those ties."""
    present = inputs.sent.present
    mean = (inputs.probabilities * present[..., None]).sum(axis=1) / np.maximum(present.sum(axis=1), 1)[:, None]
    return ranking(probability, mean)
