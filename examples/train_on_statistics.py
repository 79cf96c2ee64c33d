"""Train a classifier of digits on their cumulants alone, first on two orders and then on four."""

import torch

import cumulantnet as cn

digits = cn.tasks.digits()
estimate = cn.estimate(*digits.train, order=4, rank=20)

for order in (2, 4):
    model, stats = cn.mlp([64, 50, 10], seed=0), estimate.truncated(order)
    loss, optimiser = cn.compile(model, stats), torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(600):
        optimiser.zero_grad()
        loss(stats).backward()
        optimiser.step()
    accuracy = cn.tasks.accuracy(model, *digits.test)
    print(f"order {order}: predicted loss {loss(stats).item():.3f}, test accuracy {accuracy:.1%}")
