"""Errors of propagation against sampling, beside the peer mlp_kprop: `python -m benchmarks.accuracy`."""

import argparse
import os
import warnings
from collections import defaultdict

import torch
from scipy.stats import gmean
from torch import nn

import cumulantnet as cn
from benchmarks.random_networks import ACTIVATIONS, HAS_PEER, errors, ours, peer, random_network, reference

RULES = {"order 2": 2, "order 3": cn.Truncation(3, wide=True), "order 4": 4}
SEEDS = {16: 3, 64: 3, 256: 1}
COLUMNS = ["order 2", "mlp_kprop", "order 3", "order 4"]


def print_row(name: str, found: dict[str, list[tuple[float, float]]]) -> None:
    cells = ["{:.2g} / {:.2g}".format(*gmean(found[column])) if found.get(column) else "" for column in COLUMNS]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def random_rows() -> None:
    overall = defaultdict(list)
    for width, seeds in SEEDS.items():
        for activation in ACTIVATIONS:
            found = defaultdict(list)
            for seed in range(seeds):
                model, true = random_network(activation, width, seed), reference(activation, width, seed)
                sides = {name: ours(model, rule) for name, rule in RULES.items() if rule != 4 or width <= 64}
                sides |= {"mlp_kprop": peer(model, activation)} if HAS_PEER else {}
                for name, side in sides.items():
                    found[name].append(errors(side(), true))
            print_row(f"{activation}, {width}", found)
            for name in found:
                overall[name].append(gmean(found[name]))
        if width == 64:
            print_row("geometric mean so far", overall)
            del overall["order 4"]
    print_row("geometric mean of all", overall)


def mnist_row(data_dir: str) -> None:
    """A ReLU network trained on the images, fed the Gaussian with their mean and covariance."""
    samples, labels = cn.tasks.mnist(data_dir).train
    model = cn.mlp([784, 64, 64, 10], nn.ReLU(), seed=0)
    cn.fit_samples(model, samples, torch.eye(10)[labels], 1200, batch_size=100)
    stats = cn.estimate(samples)
    with torch.no_grad():
        outputs = torch.cat([model(cn.sample(stats, 20_000, seed=seed)[0].float()) for seed in range(25)]).double()
        found = {
            name: cn.propagate(model.double(), stats.cumulants, rule, allow_invalid=True)
            for name, rule in RULES.items()
        }
    true = outputs.mean(0), outputs.T.cov()
    print_row("MNIST, trained", {name: [errors((out.mean[0], out.cov[0]), true)] for name, out in found.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default=os.environ.get("CUMULANTNET_MNIST"))
    data_dir = parser.parse_args().data_dir
    warnings.simplefilter("ignore", cn.CumulantNetWarning)
    print(f"| Network | {' | '.join(COLUMNS)} |\n|{' --- |' * (len(COLUMNS) + 1)}")
    random_rows()
    if data_dir:
        mnist_row(data_dir)


if __name__ == "__main__":
    main()
