"""Throughput and latency against the size of a message."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from ..report import Report, machine
from .suite import ENTRIES, label


def draw(report: Report, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    rates, latencies = figure.subplots(1, 2, sharex=True)
    for series in report.data["series"]:
        points = [point for point in series.points if point.load.count == 1]
        if not points:
            continue
        index = [entry.name for entry in ENTRIES].index(series.name)
        ours, colour = ENTRIES[index].is_ours, f"C{index % 10}"
        sizes = [point.load.size for point in points]
        for axes, values in (
            (rates, [point.rate / 1e9 for point in points]),
            (latencies, [point.latency * 1e3 for point in points]),
        ):
            axes.loglog(sizes, values, "o-" if ours else "--", color=colour, markersize=4, label=series.name)
            axes.set_xticks(sizes[::-2], [label(point.load) for point in points[::-2]])
    for axes, title in (
        (rates, "Throughput, GB/s (higher is better)"),
        (latencies, "Latency, ms (lower is better)"),
    ):
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("Message size")
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.25)
    figure.legend(*rates.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"rl-bridge (solid) and its peers (dashed): {machine()}", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path)
