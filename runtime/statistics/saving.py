"""Writes statistics files. docs/formats.md describes the format."""

from typing import Any

import torch
import xxhash
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.container import FilePath, write_container
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.draws import covariance_factor

KIND = "statistics"
VERSION = 3
TRIANGLE = -1  # in place of a rank

# A triangle keeps every bit, so a small covariance stays one.
_LEAST_FACTORED_WIDTH = 64
_LEAST_FLOAT32 = 1e-30


@torch.no_grad()
def save(
    path: FilePath,
    cumulants: Cumulants,
    weights: Tensor,
    targets: Tensor | None,
    header: dict[str, Any],
    dtype: torch.dtype | None,
) -> None:
    """`dtype` is for the large tensors. The means keep their own type, since they may share a large offset."""
    if dtype not in (None, torch.float32, torch.float64):
        raise CumulantNetError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}")
    subspace = cumulants.subspace
    held = subspace.cumulants if subspace else cumulants
    tensors = {"cumulant.1": held.mean, "weights": weights} | ({} if targets is None else {"targets": targets})
    large = {f"cumulant.{order}": held.packed(order) for order in range(3, held.order + 1)}
    covariances = {"cumulant.2": held.packed(2)} if held.order > 1 else {}
    if subspace:
        tensors["centre"], large["basis"] = subspace.centre, subspace.basis
        covariances["residual"] = subspace.residual[None]
    for name, matrices in covariances.items():
        parts, ranks = zip(*map(_compact, matrices.cpu()), strict=True)
        large[name], tensors[f"{name}.ranks"] = torch.cat(parts), torch.tensor(ranks, dtype=torch.int32)
    tensors |= {name: _converted(tensor, dtype, name) for name, tensor in large.items()}
    if not header["sources"]:  # statistics given by hand are their own source, so that copies of the file are known
        content = b"".join(tensor.cpu().double().contiguous().numpy().tobytes() for tensor in tensors.values())
        header = header | {"sources": [xxhash.xxh64_hexdigest(content)]}
    write_container(path, KIND, VERSION, tensors, {"order": held.order, **header}, private=header["confidential"])


def _compact(cov: Tensor) -> tuple[Tensor, int]:
    """The lower triangle, or a factor and its rank where that takes half the room and is right to rounding."""
    width = len(cov)
    if width >= _LEAST_FACTORED_WIDTH and 4 * len(factor := covariance_factor(cov)) <= width:
        std = cov.diagonal().abs().sqrt()
        if ((factor.T @ factor - cov).abs() <= 4 * width * torch.finfo(cov.dtype).eps * std * std[:, None]).all():
            return factor.flatten().to(cov.dtype), len(factor)
    return cov[torch.ones(width, width, dtype=torch.bool).tril()], TRIANGLE


def _converted(tensor: Tensor, dtype: torch.dtype | None, name: str) -> Tensor:
    if dtype == torch.float32 != tensor.dtype and tensor.any():
        largest = float(tensor.abs().max())
        if not _LEAST_FLOAT32 <= largest <= torch.finfo(dtype).max:
            raise CumulantNetError(
                f"float32 cannot hold {name}, whose entries reach {largest:.1e}: save in float64, or rescale the data"
            )
        if ((tensor != 0) & (tensor.abs() < torch.finfo(dtype).tiny)).any():
            return tensor  # a column that is far smaller than the others would lose its digits
    return tensor.to(dtype or tensor.dtype)
