"""A truncated list of cumulants is no distribution. This module notices when that shows, and can mend it."""

from typing import Any

import torch
from torch import Tensor

from cumulantnet._base.errors import ValidityError
from cumulantnet.runtime.propagation.schedule import Schedule
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.realisability import impossibility, own_cumulants

_SLIGHT = 0.05
SAFE_ALTERNATIVES = (
    "Safe alternatives: truncation 2 on Gaussian or mixture statistics (components); or, for a polynomial first "
    "layer, truncation 2 on plug-in cumulants up to order 2 x degree, which is 4 for the quadratic."
)


def tolerance(dtype: torch.dtype) -> float:
    """The share of the largest variance that rounding may leave below zero."""
    return float(torch.finfo(dtype).eps ** 0.5)


def without_negative_rounding(cov: Tensor, is_safe: bool) -> Tensor:
    """A variance that cancels may end just below zero. If the schedule is safe, it can be there for no other reason."""
    variances = cov.detach().diagonal(dim1=-2, dim2=-1)
    if (least := float(variances.min())) < 0 and (is_safe or -least <= tolerance(cov.dtype) * variances.max()):
        return cov - torch.diag_embed(variances.clamp(max=0))
    return cov


def cause(schedule: Schedule) -> str:
    first = schedule.specs[0] if schedule.specs else None
    if any(spec.mask for spec in schedule.specs):
        return "the mask leaves out diagrams"
    if any(spec.alpha_order is not None for spec in schedule.specs):
        return "alpha_order leaves out the terms that keep a covariance positive"
    if (carried := max((spec.order for spec in schedule.specs), default=0)) > 2:
        return f"cumulants truncated at order {carried} between layers belong to no distribution"
    if first and first.family and not first.family.is_polynomial:
        return "higher cumulants enter an activation that is no polynomial as a truncated series"
    return f"the input's cumulants, up to order {first.input_order if first else 2}, belong to no distribution"


def invalid(schedule: Schedule, finding: str) -> ValidityError:
    study = "To run on and study the failure, pass allow_invalid=True (--allow-invalid)."
    return ValidityError(f"{finding}, because {cause(schedule)}. {SAFE_ALTERNATIVES} {study}")


def require_orders(schedule: Schedule, given: Cumulants) -> None:
    if schedule.lacks and not given.is_gaussian:
        gaussian = ", or if it is Gaussian say so with Cumulants(mean, cov, gaussian=True)" if given.order <= 2 else ""
        raise ValidityError(
            f'truncation="exact" needs the input up to order {schedule.lacks}, and it holds order {given.order}: give '
            f"more orders{gaussian}. With allow_invalid=True (--allow-invalid) the others count as zero."
        )


def impossible_higher_orders(result: Cumulants) -> str | None:
    """Why no distribution has them. Orders that are computed only when they are read are not judged."""
    if (held := result.storage.computed_order) < 4:
        return None
    higher = (own_cumulants(result.packed(order), result.width, order) for order in range(3, held + 1))
    return impossibility([result.cov.diagonal(dim1=-2, dim2=-1), *higher])


def _factorable(cov: Tensor) -> Tensor:
    """torch factors no matrix in half precision."""
    return cov.to(torch.promote_types(cov.dtype, torch.float32))


def is_indefinite(cov: Tensor) -> bool:
    cov = cov.detach()
    if cov.is_meta or not cov.isfinite().all():
        return False
    share, cov = tolerance(cov.dtype), _factorable(cov)
    scale = cov.diagonal(dim1=-2, dim2=-1).abs().sum(-1, keepdim=True)
    slack = (share * scale).clamp(min=torch.finfo(cov.dtype).tiny)
    return bool(torch.linalg.cholesky_ex(cov + torch.diag_embed(slack.expand(cov.shape[:-1]))).info.any())


class _Projection(torch.autograd.Function):
    """Autograd through eigh divides by the gaps between eigenvalues, which are often zero here."""

    @staticmethod
    def forward(ctx: Any, cov: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(cov)
        ctx.save_for_backward(values, vectors)
        projected: Tensor = (vectors * values.clamp(min=0)[..., None, :]) @ vectors.mT
        return (projected + projected.mT) / 2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        values, vectors = ctx.saved_tensors
        a, b = values[..., :, None], values[..., None, :]
        slopes = torch.where((a > 0) == (b > 0), (a > 0).to(a.dtype), (a.clamp(min=0) - b.clamp(min=0)) / (a - b))
        result: Tensor = vectors @ (slopes * (vectors.mT @ (cotangent + cotangent.mT) @ vectors) / 2) @ vectors.mT
        return result


def nearest_valid(cov: Tensor) -> Tensor:
    """The nearest positive semidefinite matrices."""
    return _Projection.apply(_factorable(cov)).to(cov.dtype) if is_indefinite(cov) else cov  # type: ignore[no-untyped-call]


def mended(cov: Tensor) -> Tensor | None:
    """A valid covariance for a truncated one, or None if that would change a group's by more than slightly.

    A truncation's error makes a nearly singular covariance indefinite. The truth is semidefinite, so the nearest such
    matrix is nearer to it.
    """
    if (valid := nearest_valid(cov)) is cov:
        return cov
    change, size = (torch.linalg.matrix_norm(each.detach()) for each in (valid - cov, cov))
    return valid if (change <= _SLIGHT * size).all() else None
