"""A fusion's network, declared in pgmpy."""

from dataclasses import replace

from consilience.inference import exchange
from consilience.inference.graph import Graph
from consilience.models.model import FittedModel


def graph_of(model: FittedModel) -> Graph:
    """Return a graph of its own, so that whatever is done to it leaves the model as it is."""
    network = model.network
    inner = {name for node, name in enumerate(network.names[1:], 1) if node not in network.leaves}
    latents = inner.difference(model.sources)
    return Graph(replace(network, tables=tuple(table.copy() for table in network.tables)), None, latents=latents)


def declared(model: FittedModel) -> FittedModel:
    """Declare the network in pgmpy, and return the model with the network that compiling that declaration gives."""
    return replace(model, network=exchange.from_pgmpy(exchange.to_pgmpy(model.network)))
