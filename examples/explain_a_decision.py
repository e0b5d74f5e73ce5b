"""Draw the README's example: one camera is looking at a 7, while two others see a 2.

python examples/explain_a_decision.py PICTURE.png
"""

import sys

from sklearn.datasets import load_digits

import consilience as cs
from consilience.experiments import plots

if len(sys.argv) != 2:
    sys.exit(__doc__)
pixels, y = load_digits(return_X_y=True)
views = {"top": pixels[:, :24], "middle": pixels[:, 24:40], "bottom": pixels[:, 40:]}
fusion = cs.BayesFusion().fit({name: view[100:] for name, view in views.items()}, y[100:])
row = {name: view[[7 if name == "middle" else 22]] for name, view in views.items()}
plots.decision(fusion, row).savefig(sys.argv[1], dpi=100, metadata={"Software": None})
