"""Section 9.2: how many pixels can go, to make room for a fourth cumulant?"""

import numpy as np

from cumulantnet import plots
from cumulantnet.runtime.statistics.packing import packed_size
from cumulantnet.studies import images
from cumulantnet.studies.reporting import ACCURACY, save_sweep, trend
from cumulantnet.studies.study import Context, Finding

_REMOVED = (0.0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9)
_PUBLISHED = {"samples": "constant, then falls from 0.6", "classes": "rises slightly, then falls from 0.6"}


def run(context: Context) -> list[Finding]:
    samples, labels = images.training_set(context)
    image = samples[np.argmax(labels == 3)]
    masks = np.array([np.isin(np.arange(image.size), images.kept_pixels(image.size, share, 0)) for share in _REMOVED])
    figure = images.gallery({"kept pixels": masks, "image": masks * image})
    for ax, share in zip(figure.axes, _REMOVED, strict=False):
        ax.set_title(f"{share:.0%} removed", fontsize="x-small")
    context.save_figure("fig31", figure)

    runs = images.image_sweep(context, list(_PUBLISHED), [(1, context.size(100, 20))], _REMOVED)
    save_sweep(context, "fig32", runs, ACCURACY)
    figure, (ax,) = plots.panels()
    plots.sweep(runs, "removed", ACCURACY, by="method", ax=ax).set_xlabel("fraction of pixels removed")
    context.save_figure("fig32", figure)

    name, kept = images.data_name(context), int(masks[_REMOVED.index(0.6)].sum())
    memory = f"{4e-9 * kept**4:.3g} dense, {4e-9 * packed_size(kept, 4):.3g} packed"
    return [
        *(
            trend(f"{name}, accuracy (%) on {method}", published, runs.where(method=method), "removed", ACCURACY)
            for method, published in _PUBLISHED.items()
        ),
        Finding(f"{name}, 60% removed: one fourth cumulant in float32 (GB)", "38.4", memory),
    ]
