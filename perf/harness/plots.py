"""Draws the plots: throughput, the advantage over Kafka, and latency by percentile."""

import math
import statistics
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from .lab import KAFKA, RAUDAL
from .results import Results
from .rows import ROWS
from .tables import advantage, number

COLORS = {KAFKA: "#8a8f98", RAUDAL: "#0b6fb8"}


def _axes(height_in: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, height_in), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def throughput(results: Results) -> Figure | None:
    rows = [row for row in ROWS if row.group in ("produce", "fetch") and results.variants(row.name)]
    if not rows:
        return None
    figure, axes = _axes(1.2 + 0.5 * len(rows))
    for shift, name in ((-0.2, KAFKA), (0.2, RAUDAL)):
        label: str | None = name.title()
        for place, row in enumerate(rows):
            if spread := results.spread(row.name, name, "mb_per_s"):
                whiskers = [[spread.median - spread.lowest], [spread.highest - spread.median]]
                axes.barh(place + shift, spread.median, 0.38, xerr=whiskers, color=COLORS[name], label=label)
                axes.text(spread.highest * 1.08, place + shift, number(spread.median), va="center", size=8)
                label = None
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set(xscale="log", xlabel="MB of records per second (median and range, log scale)")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    return figure


def efficiency(results: Results) -> Figure | None:
    pairs = [(row, row.measures[0]) for row in ROWS if row.group in ("produce", "fetch")]
    bars = {
        row.title: times
        for row, measure in pairs
        if measure.key.startswith("cpu_") and (times := advantage(results, row, measure))
    }
    if not bars:
        return None
    figure, axes = _axes(1 + 0.35 * len(bars))
    axes.bar_label(axes.barh(list(bars), list(bars.values()), color=COLORS[RAUDAL]), fmt="%.1f×", padding=3)
    axes.axvline(1, color=COLORS[KAFKA], linestyle="--")
    axes.set_xlabel("Work per second of broker CPU (Kafka = 1)")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    return figure


def latency(results: Results) -> Figure | None:
    if not results.variants("e2e"):
        return None
    figure, axes = _axes(4)
    for name in sorted(results.variants("e2e")):
        curves = [sample["curve_us"] for sample in results.samples("e2e", name)]
        nines = [-math.log10(1 - percentile / 100) for percentile, _ in curves[0]]
        rounds_ms = [[us / 1e3 for _, us in points] for points in zip(*curves, strict=True)]
        axes.plot(nines, [statistics.median(ms) for ms in rounds_ms], color=COLORS[name], label=name.title())
        lowest, highest = [min(ms) for ms in rounds_ms], [max(ms) for ms in rounds_ms]
        axes.fill_between(nines, lowest, highest, color=COLORS[name], alpha=0.15, linewidth=0)
    axes.set_xticks([math.log10(2), 1, 2, 3, 4], ["p50", "p90", "p99", "p99.9", "p99.99"])
    axes.set(yscale="log", ylabel="ms (median and range of the rounds)")
    axes.set_title("End to end, 1 KB at 1,000 per second")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    return figure


def draw(results: Results, directory: Path) -> list[Path]:
    # Text stays text and ids stay fixed, so the files are small and change only with the results.
    matplotlib.rcParams["svg.fonttype"] = "none"
    matplotlib.rcParams["svg.hashsalt"] = "raudal"
    written = []
    for plot in (throughput, efficiency, latency):
        if figure := plot(results):
            directory.mkdir(parents=True, exist_ok=True)
            written.append(directory / f"{plot.__name__}.svg")
            figure.savefig(written[-1], metadata={"Date": None})
    return written
