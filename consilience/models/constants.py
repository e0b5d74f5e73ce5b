"""The thresholds that several features share. Every other modelling constant is defined beside its feature.

Each is marked `Final`, which is how benchmarks/constants.py finds it. They affect only learning, so changing one does
not change the answers of a fitted model.
"""

from typing import Final

#: Enough rows to estimate a proportion. Fewer are no evidence of a change, since people tend to label unusual rows.
AMPLE_ROWS: Final = 20
#: With fewer rows than this, a good source may be right on all of them by chance, or show no significant gain.
TELLING_ROWS: Final = 50
#: Significance thresholds, in standard errors: for the held-out gain of a term or a chain; for that of any other
#: optional part; and for a finding about one source among many.
TERM_GAIN: Final = 1.5
CLEAR_GAIN: Final = 2.0
STRONG_EVIDENCE: Final = 3.0
#: The proportions that count as rare, as few, as large enough to matter, and as most.
RARE_SHARE: Final = 0.01
FEW_SHARE: Final = 0.05
NOTABLE_SHARE: Final = 0.1
MOST_SHARE: Final = 0.75
#: The prior expectation of a source's fault rate.
USUAL_FAULT_RATE: Final = 0.02
