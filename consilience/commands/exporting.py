"""The command `export`."""

from collections.abc import Sequence
from pathlib import Path

import consilience as cs
from consilience.commands.showing import load_trusting
from consilience.commands.terminal import Terminal
from consilience.core.files import protect
from consilience.core.wording import listing


def export(model: Path, trusted: Sequence[str], output: Path, screen: Terminal) -> None:
    protect([model], output)
    fusion = load_trusting(model, trusted)
    cs.export(fusion, output)
    screen.say(
        f"Wrote {output} ({output.stat().st_size / 1000:,.0f} kB), which gave the model's answers on trial rows."
    )
    described = {name: source.description(name, fusion.classes_) for name, source in fusion.sources_.items()}
    if vectors := [name for name, about in described.items() if about.get("training_vectors")]:
        screen.say(f"It holds training vectors of {listing(vectors)}, so treat it as you would the data.")
