"""Train a classifier of digits on their cumulants alone, first on two orders and then on four."""

import cumulantnet as cn
from cumulantnet import tasks

digits = tasks.digits()
stats = cn.estimate(*digits.train, order=4, rank=20)

for order in (2, 4):
    model = cn.mlp([64, 50, 10], seed=0)
    history = cn.fit(model, stats.truncated(order), steps=600, lr=1e-2)
    accuracy = tasks.accuracy(model, *digits.test)
    print(f"order {order}: predicted loss {history.loss[-1]:.3f}, test accuracy {accuracy:.1%}")
