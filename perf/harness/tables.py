"""Turns results into Markdown tables."""

from collections.abc import Iterable

from .experiments import Load
from .lab import KAFKA, RAUDAL
from .replication import UNREPLICATED
from .results import Results, Spread
from .rows import CLUSTER_GROUPS, ROWS, Measure, Row

HEADLINE_ROWS = ("produce-small", "produce-16k", "produce-synced", "fetch-16k", "e2e", "start")
# The most that memory and CPU per request may grow. No change means no more than runs differ by.
SCALING_LIMITS = {"scale-partitions": (10, 1.5), "scale-connections": (10, 1.5), "scale-stored": (1.2, 1.2)}
# The most that three copies may cost, in units of one.
REPLICATION_LIMIT = 4
MISSING = "–"
# These groups have tables of their own, apart from the main two.
OWN_TABLES = ("java", "compaction", "groups", "transactions", "tls", *CLUSTER_GROUPS)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def cell(spread: Spread | None, with_range: bool = True) -> str:
    if spread is None:
        return MISSING
    if not with_range or spread.lowest == spread.highest:
        return number(spread.median)
    return f"{number(spread.median)} ({number(spread.lowest)} to {number(spread.highest)})"


def table(heads: list[str], lines: Iterable[list[str]]) -> str:
    body = list(lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *body]) if body else ""


def advantage(results: Results, row: Row, measure: Measure) -> float | None:
    """How many times better than Kafka's median Raudal's is."""
    kafka, raudal = (results.spread(row.name, name, measure.key) for name in (KAFKA, RAUDAL))
    if kafka is None or raudal is None:
        return None
    above, below = (raudal, kafka) if measure.higher_is_better else (kafka, raudal)
    return above.median / below.median if below.median else None


def comparison(results: Results, rows: Iterable[Row], targets: bool | None, brief: bool = False) -> str:
    """A line for each measure that has a target, or for each that has none, or with None for both."""
    with_targets = targets is not False and not brief
    lines = []
    for row in (row for row in rows if RAUDAL in row.variants and results.variants(row.name)):
        for measure in (measure for measure in row.measures if targets in (None, measure.target is not None)):
            times = advantage(results, row, measure)
            line = [measure.workload or row.title, measure.title]
            line += [cell(results.spread(row.name, name, measure.key), not brief) for name in (KAFKA, RAUDAL)]
            line.append(MISSING if times is None else f"{times:,.1f}×")
            target = target_cell(measure, times, results.spread(row.name, RAUDAL, measure.key))
            lines.append(line + [target] * with_targets)
    return table(["Workload", "Measure", "Kafka", "Raudal", "Times better"] + ["Target"] * with_targets, lines)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def target_cell(measure: Measure, times: float | None, raudal: Spread | None) -> str:
    if measure.limit is not None:
        return f"at most {measure.limit:g}" + (f", {verdict(raudal.highest <= measure.limit)}" if raudal else "")
    if measure.target is None:
        return MISSING
    return f"{measure.target:g}×" + ("" if times is None else f", {verdict(times >= measure.target)}")


def details(results: Results, rows: Iterable[Row]) -> str:
    columns = {
        "requests_per_s": "Requests/s",
        "mb_per_s": "MB/s",
        "cpu_us_per_request": "CPU µs/request",
        "cpu_s_per_gib": "CPU s/GiB",
        "rss_mib": "RSS MiB",
        "compiler_percent": "JVM compiler %",
        "broker_percent": "Broker busy %",
        "generator_percent": "Generator busy %",
    }
    lines = []
    for row in (row for row in rows if isinstance(row.experiment, Load)):
        for name in sorted(results.variants(row.name)):
            bound = results.spread(row.name, name, "generator_bound")
            cells = [cell(results.spread(row.name, name, key), with_range=False) for key in columns]
            cells[-1] += " (the limit)" if bound and bound.median >= 0.5 else ""
            lines.append([f"`{row.name}`", name.title(), str(len(results.samples(row.name, name))), *cells])
    return table(["Row", "Broker", "Rounds", *columns.values()], lines)


def by_variant(results: Results, rows: Iterable[Row], group: str, head: str) -> str:
    """A line for each variant, and a column for each measure of the group's rows that run Raudal alone."""
    rows = [row for row in rows if row.group == group and RAUDAL not in row.variants]
    columns = [(row, measure) for row in rows for measure in row.measures]
    heads = [f"{row.title}: {one.title}" if len(rows) > 1 else one.title for row, one in columns]
    lines = (
        [f"`{variant}`" if variant.startswith("--") else variant]
        + [cell(results.spread(row.name, variant, measure.key)) for row, measure in columns]
        for variant in dict.fromkeys(variant for row in rows for variant in results.variants(row.name))
    )
    return table([head, *heads], lines)


def scaling(results: Results, rows: Iterable[Row]) -> str:
    measures = {"anon_mib": "anonymous memory, MiB", "cpu_us_per_request": "broker CPU, µs per request"}
    lines = []
    for row in (row for row in rows if row.name in SCALING_LIMITS):
        for (key, title), limit in zip(measures.items(), SCALING_LIMITS[row.name], strict=True):
            if cells := growth_cells(results, row, row.variants, key, limit):
                lines.append([row.title, title, *cells])
    return table(["Step", "Measure", "Before", "After", "Growth", "Limit"], lines)


def replication_cost(results: Results, rows: Iterable[Row]) -> str:
    lines = (
        [row.measures[0].title, *cells]
        for row in rows
        if UNREPLICATED in row.variants
        and (cells := growth_cells(results, row, (UNREPLICATED, RAUDAL), row.measures[0].key, REPLICATION_LIMIT))
    )
    return table(["Raudal", "One node", "Three nodes", "Growth", "Limit"], lines)


def growth_cells(results: Results, row: Row, variants: tuple[str, ...], key: str, limit: float) -> list[str]:
    small, large = (results.spread(row.name, variant, key) for variant in variants)
    if not (small and large and small.median):
        return []
    growth = large.median / small.median
    return [cell(small), cell(large), f"{growth:.2f}×", f"{limit:g}×, {verdict(growth <= limit)}"]


def setup(results: Results) -> str:
    """Where merged runs differ, every value is shown."""
    merged: dict[str, dict[str, None]] = {}
    for one in results.setups():
        for name, value in one.items():
            merged.setdefault(name, {})[value] = None
    return table(["Setup", ""], ([name, "; ".join(values)] for name, values in merged.items()))


def commands(rows: Iterable[Row]) -> str:
    lines = (
        [f"`{row.name}`", f"`{load.flat_out()}{f' --rate {load.rate_per_s}' if load.rate_per_s else ''}`"]
        for row in rows
        if isinstance(load := row.experiment, Load)
    )
    return table(["Row", "`raudal bench`"], lines)


def measured(results: Results, rows: Iterable[Row] = ROWS) -> dict[str, str]:
    """The tables of figures, by the name of their marker."""
    rows = list(rows)
    main_rows = [row for row in rows if row.group not in OWN_TABLES]
    return {
        "targets": comparison(results, main_rows, targets=True),
        "details": details(results, rows),
        "extra": comparison(results, main_rows, targets=False),
        "cross-check": comparison(results, (row for row in rows if row.group == "java"), targets=False),
        "compaction": comparison(results, (row for row in rows if row.group == "compaction"), targets=False),
        "groups": comparison(results, (row for row in rows if row.group == "groups"), targets=None),
        "transactions": comparison(results, (row for row in rows if row.group == "transactions"), targets=None),
        "tls": comparison(results, (row for row in rows if row.group == "tls"), targets=None),
        "replication": comparison(results, (row for row in rows if row.group in CLUSTER_GROUPS), targets=None),
        "replication-cost": replication_cost(results, rows),
        "keyed": by_variant(results, rows, "java", "Run"),
        "scaling": scaling(results, rows),
        "sweep": by_variant(results, rows, "sweep", "Flags"),
        "sweep-disk": by_variant(results, rows, "sweep-disk", "Flags"),
    }


def every(results: Results) -> dict[str, str]:
    headline = comparison(results, (row for row in ROWS if row.name in HEADLINE_ROWS), targets=True, brief=True)
    return measured(results) | {"headline": headline, "setup": setup(results), "commands": commands(ROWS)}
