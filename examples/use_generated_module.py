"""Use a generated kernel on its own: this script imports nothing from cumulantnet.

Write the kernel beside this script first:

    cumulantnet generate --truncation 2 --input-order 2 --backend torch --out examples/gaussian_layer.py
"""

import torch
from gaussian_layer import layer

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
alpha = 0.5
weight, bias = torch.randn(3, 2), torch.randn(3)
mean, cov = torch.tensor([0.4, -0.4]), torch.tensor([[0.05, 0.02], [0.02, 0.08]])

predicted_mean, predicted_cov = layer(weight, bias, (mean, cov), (alpha,))

z = torch.distributions.MultivariateNormal(mean, cov).sample((1_000_000,)) @ weight.T + bias
y = z + alpha * z**2
print(f"largest error of the mean:       {(predicted_mean - y.mean(0)).abs().max():.1e}")
print(f"largest error of the covariance: {(predicted_cov - y.T.cov()).abs().max():.1e}")
