"""Each policy's goodput against the fraction of GPUs that has failed."""

from dataclasses import replace
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .simulator import POLICIES, Cluster, simulate

_STEPS = 10


def draw(cluster: Cluster, seed: int, path: Path) -> None:
    """From no failures to twice the cluster's, which is marked."""
    most = min(1.0, 2 * cluster.failed) or 0.01
    fractions = sorted({cluster.failed, *(most * step / _STEPS for step in range(_STEPS + 1))})
    results = [simulate(replace(cluster, failed=failed), seed) for failed in fractions]

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    marked = fractions.index(cluster.failed)
    for policy in reversed(POLICIES):
        values = [result[policy] for result in results]
        axes.plot(fractions, values, "o-", markevery=[marked], label=f"{policy}: {values[marked]:.1%}")
    axes.set_title(f"Simulated goodput of {cluster.gpus:,} GPUs at TP {cluster.tp}", fontsize=10)
    axes.set_xlabel("GPUs failed")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    axes.legend(title=f"With {100 * cluster.failed:.3g}% failed", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
