"""Train one small network for each half of a digit, through the fusion. Needs the `pyro` extra.

The networks are first trained separately, and the fusion is fitted on held-out rows. They are then fine-tuned on the
loss of the fused posterior, so that each concentrates on what the other cannot see.
"""

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import nll_loss

import consilience as cs

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data / 16), torch.tensor(digits.target)
train, held_out, test = torch.randperm(len(labels)).split([900, 400, 497])
pixels = {"top": slice(0, 32), "bottom": slice(32, 64)}
networks = torch.nn.ModuleDict({name: torch.nn.Linear(32, 10) for name in pixels}).double()


def scores(rows):
    return {name: networks[name](images[rows, own]).softmax(dim=1) for name, own in pixels.items()}


def minimise(loss, steps):
    optimiser = torch.optim.Adam(networks.parameters(), lr=0.03)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()


def report(stage, log_posterior):
    accuracy = (log_posterior.argmax(dim=1) == labels[test]).double().mean()
    print(f"{stage:<28} accuracy {accuracy:.1%}  log loss {nll_loss(log_posterior, labels[test]):.3f}")


minimise(lambda: sum(nll_loss(p.log(), labels[train]) for p in scores(train).values()), steps=30)
fusion = cs.BayesFusion().fit(
    {name: p.detach().numpy() for name, p in scores(held_out).items()}, labels[held_out].numpy()
)
module = fusion.to_torch()
report("trained alone", module(scores(test)))

minimise(lambda: nll_loss(module(scores(train)), labels[train]), steps=30)
report("trained through the fusion", module(scores(test)))
