"""The command `export`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import consilience as cs
from consilience.commands.showing import load_trusting
from consilience.commands.terminal import Terminal
from consilience.core.files import protect
from consilience.core.wording import counted, listing, show
from consilience.models.bridges.onnx_graph import METADATA_KEY


def export(model: Path, trusted: Sequence[str], output: Path, screen: Terminal, **options: Any) -> None:
    """Write the ONNX file, and say what it holds of the training data. The `options` go to `cs.export`."""
    protect([model], output)
    cs.export(load_trusting(model, trusted), output, **options)
    screen.say(
        f"Wrote {output} ({output.stat().st_size / 1000:,.0f} kB), which gave the model's answers on trial rows."
    )
    import onnx

    about = json.loads({entry.key: entry.value for entry in onnx.load(output).metadata_props}[METADATA_KEY])
    if organs := about.get("organs"):
        screen.say(f"It includes the image network, and takes pictures of {listing(own['name'] for own in organs)}.")
    for source in about["sources"]:
        name = show(source["name"])
        if count := source.get("pooled_values"):
            screen.say(f"In {name}, {source['states'][-1]!r} stands for {counted(count, 'rare value')}.")
        if classes := source.get("classes_left_out"):
            screen.say(f"In the file, {name} gives no evidence on {listing(classes)}: it had too few rows.")
    if held := about.get("holds"):
        screen.say(f"Of your data it holds {'; '.join(held)}.")
