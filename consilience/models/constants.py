"""The thresholds that several features share. Any other modelling constant stands beside its feature.

Each is marked `Final`, by which benchmarks/constants.py finds it. They shape learning only: a fitted model holds its
own numbers.
"""

from typing import Final

#: So many rows estimate a share, such as that of a class. Fewer show no change, since people pick out the odd ones.
AMPLE_ROWS: Final = 20
#: With fewer rows than this, a good source may well be right on all of them, or show no clear gain.
TELLING_ROWS: Final = 50
#: In standard errors: the gain on held-out rows that a term or a chain needs, and that any other optional part does;
#: and the evidence for a finding about one source among many.
TERM_GAIN: Final = 1.5
CLEAR_GAIN: Final = 2.0
STRONG_EVIDENCE: Final = 3.0
#: The shares that count as rare, as few, as large enough to matter, and as most.
RARE_SHARE: Final = 0.01
FEW_SHARE: Final = 0.05
NOTABLE_SHARE: Final = 0.1
MOST_SHARE: Final = 0.75
#: The fault rate that is expected before any row is seen.
USUAL_FAULT_RATE: Final = 0.02
