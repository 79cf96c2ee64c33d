"""The thesis's outlook: invertible networks that see only cumulants."""

from typing import Any

import numpy as np
import torch

import cumulantnet as cn
from cumulantnet import plots
from cumulantnet.studies.study import Context, Finding, save_sweep

_WIDTH, _CLOSE = 4, 0.02
_KL = "KL (nats)"


def _taught(seed: int, rows: int, steps: int) -> tuple[cn.Flow, cn.Flow]:
    """The student sees four cumulants: those of so many rows, or the exact ones for 0."""
    teacher, student = (cn.flow(_WIDTH, seed=2 * seed + each, dtype=torch.float64) for each in (0, 1))
    teacher.requires_grad_(False)
    given: Any = cn.estimate(teacher.sample(rows, seed), order=4) if rows else teacher.cumulants(4)
    cn.fit(student, given, steps, lr=1e-2, schedule="cosine", objective="likelihood")
    return teacher, student.requires_grad_(False)


def student_run(seed: int, rows: int, steps: int) -> dict[str, Any]:
    teacher, student = _taught(seed, rows, steps)
    ours, best = (cn.loss(each, teacher.cumulants(4), objective="likelihood") for each in (student, teacher))
    return {_KL: float(ours - best)}


def run(context: Context) -> list[Finding]:
    steps, findings = context.size(200, 20), []
    settings = [{"rows": rows, "steps": steps} for rows in (0, 10_000)]
    runs = context.sweep(student_run, settings, context.seeds(10, 2))
    save_sweep(context, "student", runs, _KL)
    for rows, source in ((0, "exact cumulants"), (10_000, "the cumulants of 10,000 rows")):
        gaps = np.array([row[_KL] for row in runs.where(rows=rows).rows()])
        ours = f"{(gaps < _CLOSE).sum()} within {_CLOSE} nats; at worst {gaps.max():.2g}"
        findings.append(Finding(f"A student of width {_WIDTH} on {source}", "", ours, len(gaps)))
    _draw_couplings(context, *_taught(0, 10_000, steps))
    return [*findings, _bent_density(context, steps)]


def _draw_couplings(context: Context, teacher: cn.Flow, student: cn.Flow) -> None:
    figure, axes = plots.panels(2, 3, size=(3.4, 2.0))
    pairs = zip(teacher.couplings(4)[2:], student.couplings(4)[2:], strict=True)
    for column, (true, learnt) in enumerate(pairs):
        order, reach = true.ndim, float(true.abs().max())
        for ax, name, tensor in zip(axes[column::3], ("teacher", "student"), (true, learnt), strict=True):
            image = ax.imshow(tensor.reshape(_WIDTH ** (order // 2), -1), cmap="RdBu_r", vmin=-reach, vmax=reach)
            ax.set(xticks=[], yticks=[], title=f"{name}, order {order}")
            figure.colorbar(image, ax=ax)
    context.save_figure("couplings", figure)


def _bent_density(context: Context, steps: int) -> Finding:
    """An arc of a circle, which no flow of depth 1 gives exactly."""
    angle, radius = np.random.default_rng(0).normal((0, 2), (0.5, 0.12), (20_000, 2)).T
    rows, held_out = torch.from_numpy(np.stack([radius * np.sin(angle), radius * np.cos(angle)], 1)).chunk(2)
    model = cn.flow(2, dtype=torch.float64)
    cn.fit(model, cn.estimate(rows, order=4), steps, lr=1e-2, schedule="cosine", objective="likelihood")
    model.requires_grad_(False)
    grid = torch.meshgrid(torch.linspace(-2.6, 2.6, 200), torch.linspace(-0.2, 2.6, 200), indexing="xy")
    log_density = model.log_prob(torch.stack(grid, 2))
    figure, (ax,) = plots.panels(size=(5, 3))
    ax.plot(*held_out[:3000].T, ".", markersize=2, alpha=0.4)
    ax.contour(*grid, log_density.max() - log_density, levels=[0.5, 2, 4.5], colors="black", linewidths=1)
    ax.set(aspect="equal", title="Held-out rows, and the density learnt from four cumulants")
    context.save_figure("density", figure)
    gaussian = torch.distributions.MultivariateNormal(rows.mean(0), rows.T.cov())
    losses = ", ".join(f"{-each.log_prob(held_out).mean():.3f}" for each in (model, gaussian))
    return Finding("An arc: the held-out loss (nats) of a flow of depth 1, and of a Gaussian", "", losses, 1)
