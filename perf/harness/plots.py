"""Draws the plots: throughput, the advantage over Kafka, and latency by percentile."""

import math
import statistics
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from .results import Results
from .rows import ROWS, Row
from .tables import advantage, is_durable, number, source
from .variants import KAFKA, RAUDAL, UNSYNCED

COLORS = {KAFKA: "#8a8f98", RAUDAL: "#0b6fb8", UNSYNCED: "#8fc1e8"}
LABELS = {KAFKA: "Kafka's default: does not sync", RAUDAL: "Raudal's default: syncs", UNSYNCED: "Raudal, --fsync never"}


def _plotted_rows(results: Results) -> list[Row]:
    """Returns the rows to plot. The labels say that only Raudal syncs, so rows measured otherwise are left out."""
    rows = (row for row in ROWS if row.group in ("produce", "fetch") and not row.kafka_syncs)
    return [row for row in rows if is_durable(results, row.name)]


def _name_builds(figure: Figure, results: Results, rows: list[str]) -> None:
    builds = source(*(results.origin(row, RAUDAL) for row in rows), with_mode=False)
    figure.supxlabel(f"Raudal at {builds}", x=0.99, ha="right", size=7, color=COLORS[KAFKA])


def _axes(height_in: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(10, height_in), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def throughput(results: Results) -> Figure | None:
    rows = _plotted_rows(results)
    if not rows:
        return None
    figure, axes = _axes(1.4 + 0.6 * len(rows))
    for shift, name in ((-0.28, KAFKA), (0, RAUDAL), (0.28, UNSYNCED)):
        label: str | None = LABELS[name]
        for place, row in enumerate(rows):
            if spread := results.spread(row.name, name, "mb_per_s"):
                whiskers = [[spread.median - spread.lowest], [spread.highest - spread.median]]
                axes.barh(place + shift, spread.median, 0.26, xerr=whiskers, color=COLORS[name], label=label)
                axes.text(spread.highest * 1.08, place + shift, number(spread.median), va="center", size=8)
                label = None
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set(xscale="log", xlabel="MB of records per second (median and range, log scale)")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.legend(frameon=False, loc="outside upper right", ncols=3)
    _name_builds(figure, results, [row.name for row in rows])
    return figure


def efficiency(results: Results) -> Figure | None:
    rows = _plotted_rows(results)
    bars = {row.title: times for row in rows if (times := advantage(results, row, row.measures[0]))}
    if not bars:
        return None
    figure, axes = _axes(1.4 + 0.35 * len(bars))
    axes.bar_label(axes.barh(list(bars), list(bars.values()), color=COLORS[RAUDAL]), fmt="%.1f×", padding=3)
    axes.axvline(1, color=COLORS[KAFKA], linestyle="--")
    axes.set_xlabel("Work per second of broker CPU (Kafka = 1)")
    figure.suptitle("Raudal's default, which syncs, against Kafka's default, which does not")
    _name_builds(figure, results, [row.name for row in rows])
    axes.margins(x=0.1)
    axes.invert_yaxis()
    return figure


def latency(results: Results) -> Figure | None:
    if not is_durable(results, "e2e"):
        return None
    figure, axes = _axes(4)
    for name in sorted(results.variants("e2e")):
        curves = [sample["curve_us"] for sample in results.samples("e2e", name)]
        nines = [-math.log10(1 - percentile / 100) for percentile, _ in curves[0]]
        rounds_ms = [[us / 1e3 for _, us in points] for points in zip(*curves, strict=True)]
        axes.plot(nines, [statistics.median(ms) for ms in rounds_ms], color=COLORS[name], label=LABELS[name])
        lowest, highest = [min(ms) for ms in rounds_ms], [max(ms) for ms in rounds_ms]
        axes.fill_between(nines, lowest, highest, color=COLORS[name], alpha=0.15, linewidth=0)
    axes.set_xticks([math.log10(2), 1, 2, 3, 4], ["p50", "p90", "p99", "p99.9", "p99.99"])
    axes.set(yscale="log", ylabel="ms (median and range of the rounds)")
    axes.set_title("End to end, 1 KB at 1,000 per second")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    _name_builds(figure, results, ["e2e"])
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
