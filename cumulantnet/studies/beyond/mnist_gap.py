"""Beyond the thesis: fourth cumulants in a principal subspace, and mixtures, close the gap on MNIST."""

from cumulantnet import plots
from cumulantnet.studies import images
from cumulantnet.studies.reporting import ACCURACY, averaged, save_sweep
from cumulantnet.studies.study import Context, Finding


def run(context: Context) -> list[Finding]:
    richer = context.size(
        ["order 4, rank 20", "order 4, rank 50", "16 components, rank 50"],
        ["order 4, rank 20", "4 components, rank 20"],
    )
    methods, width = ["samples", "classes", *richer], context.size(100, 20)
    runs = images.image_sweep(context, methods, [(1, width)])
    save_sweep(context, "gap", runs, ACCURACY)
    title = f"{images.data_name(context)}, depth 1, width {width}"
    rows = runs.summary(ACCURACY)
    figure, (ax,) = plots.panels(size=(5.5, 2.6))
    ax.errorbar(
        [row["mean"] for row in rows],
        methods,
        xerr=[row["standard_error"] for row in rows],
        fmt="o",
        capsize=3,
    )
    ax.axvline(rows[0]["mean"], color="grey", linestyle="--", linewidth=1)
    ax.set(xlabel=ACCURACY, title=title, ylim=(len(methods) - 0.5, -0.5))
    context.save_figure("gap", figure)
    published = {"classes": "4 to 5 points below samples"}
    return [
        averaged(f"{title}, {method}: accuracy (%)", published.get(method, ""), runs.where(method=method))
        for method in methods
    ]
