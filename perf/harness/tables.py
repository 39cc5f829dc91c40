"""Turns results into Markdown tables."""

from collections.abc import Iterable
from dataclasses import dataclass

from .experiments import Load
from .replication import UNREPLICATED
from .results import Origin, Results, Spread
from .rows import CLUSTER_GROUPS, ROWS, Measure, Row
from .variants import BASELINE, DURABLE_MODE, KAFKA, RAUDAL, UNSYNCED

# The keys of the measures that the README shows, by row.
HEADLINE = {
    "produce-small": ("cpu_us_per_request",),
    "produce-16k": ("cpu_s_per_gib",),
    "produce-1m": ("cpu_s_per_gib",),
    "produce-partitions": ("cpu_s_per_gib",),
    "fetch-16k": ("cpu_s_per_gib",),
    "e2e": ("e2e_p50_ms", "e2e_p99_ms"),
    "start": ("start_s", "anon_mib"),
    "produce-synced": ("requests_per_s",),
}
HEADLINE_BROKERS = ("Kafka's default: does not sync", "Raudal's default: syncs before it acknowledges")
SCALING_ROWS = ("scale-partitions", "scale-connections", "scale-stored")
CHANGE_COST_ROWS = ("growth-topics", "growth-groups")
# A broker that reaches this share of a fixed rate has held it.
HELD_SHARE = 0.95
MISSING = "–"
SHOWN_ABOVE = "above"


@dataclass(frozen=True)
class Line:
    cells: list[str]
    # The commit and mode of the Raudal that was measured. It is empty on a line that has only Kafka's figures.
    source: str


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


def sourced_table(heads: list[str], lines: Iterable[Line]) -> str:
    """Returns a table that names the measured Raudal builds: once below it, or on each line if they differ."""
    body = list(lines)
    sources = {line.source for line in body if line.source}
    if len(sources) > 1:
        return table([*heads, "Raudal measured at"], ([*line.cells, line.source or MISSING] for line in body))
    caption = f"\n\nRaudal was measured at {sources.pop()}." if sources else ""
    return table(heads, (line.cells for line in body)) + caption


def source(*origins: Origin | None, with_mode: bool = True) -> str:
    texts = (f"{one.build} with `--fsync {one.fsync}`" if with_mode else one.build for one in origins if one)
    return " and ".join(dict.fromkeys(texts))


def is_durable(results: Results, row: str) -> bool:
    """Returns whether Raudal with its default flags was measured with `--fsync always` in this row."""
    origin = results.origin(row, RAUDAL)
    return origin is not None and origin.fsync == DURABLE_MODE


def times_better(measure: Measure, reference: Spread | None, subject: Spread | None) -> float | None:
    if reference is None or subject is None:
        return None
    above, below = (subject, reference) if measure.higher_is_better else (reference, subject)
    return above.median / below.median if below.median else None


def advantage(results: Results, row: Row, measure: Measure, variant: str = RAUDAL) -> float | None:
    """Returns how many times better the variant's median is than Kafka's."""
    kafka, raudal = (results.spread(row.name, name, measure.key) for name in (KAFKA, variant))
    return times_better(measure, kafka, raudal)


def has_kafka_fallen_behind(results: Results, row: Row) -> bool:
    """Returns whether Kafka missed a fixed rate. Its latency is then the age of a queue that grows with the run."""
    load, reached = row.experiment, results.spread(row.name, KAFKA, "mb_per_s")
    if not isinstance(load, Load) or not load.rate_per_s or reached is None:
        return False
    return reached.median < HELD_SHARE * load.rate_per_s * load.record_bytes / 1e6


def comparison_line(results: Results, row: Row, measure: Measure, variant: str, with_range: bool) -> Line:
    kafka, raudal = (cell(results.spread(row.name, name, measure.key), with_range) for name in (KAFKA, variant))
    if row.kafka_syncs and kafka != MISSING:
        kafka += " with `flush.messages=1`"
    times = advantage(results, row, measure, variant)
    if measure.key.endswith("_ms") and has_kafka_fallen_behind(results, row):
        kafka, times = "fell behind the rate", None
    cells = [
        measure.workload or row.title,
        measure.title,
        kafka,
        raudal,
        MISSING if times is None else f"{times:,.1f}×",
    ]
    return Line(cells, source(results.origin(row.name, variant)))


def comparison(results: Results, rows: Iterable[Row], variant: str = RAUDAL) -> str:
    """Compares Kafka with one variant of Raudal, with a line for each measure that either has a figure for."""
    lines = (
        comparison_line(results, row, measure, variant, with_range=True)
        for row in rows
        for measure in row.measures
        if variant in row.variants and any(results.spread(row.name, name, measure.key) for name in (KAFKA, variant))
    )
    raudal = "Raudal with `--fsync never`" if variant == UNSYNCED else "Raudal"
    return sourced_table(["Workload", "Measure", "Kafka", raudal, "Times better"], lines)


def headline(results: Results) -> str:
    """Returns the README's table. Its titles say that Raudal syncs, so rows measured without syncs are left out."""
    by_name = {row.name: row for row in ROWS}
    lines = (
        comparison_line(results, by_name[name], measure, RAUDAL, with_range=False)
        for name, keys in HEADLINE.items()
        for measure in by_name[name].measures
        if measure.key in keys and is_durable(results, name)
    )
    return sourced_table(["Workload", "Measure", *HEADLINE_BROKERS, "Times better"], lines)


def against_baseline(results: Results, baseline: Results, rows: Iterable[Row]) -> str:
    lines = []
    for row in rows:
        for measure in row.measures:
            old, new = baseline.spread(row.name, BASELINE, measure.key), results.spread(row.name, UNSYNCED, measure.key)
            if times := times_better(measure, old, new):
                lines.append([row.title, measure.title, cell(old), cell(new), f"{times:.2f}×"])
    brokers = ["Baseline with `--fsync never`", "Raudal with `--fsync never`"]
    return table(["Workload", "Measure", *brokers, "Times better"], lines)


def details(results: Results, rows: Iterable[Row]) -> str:
    """Lists the figures of each `raudal bench` row that its comparison table does not already show."""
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
        compared = {measure.key for measure in row.measures}
        for name in sorted(results.variants(row.name)):
            bound = results.spread(row.name, name, "generator_bound")
            cells = [
                SHOWN_ABOVE if key in compared else cell(results.spread(row.name, name, key), with_range=False)
                for key in columns
            ]
            cells[-1] += " (the limit)" if bound and bound.median >= 0.5 else ""
            origin = None if name == KAFKA else results.origin(row.name, name)
            broker = f"Raudal, `--fsync {origin.fsync}`" if origin else "Kafka"
            rounds = str(len(results.samples(row.name, name)))
            lines.append(Line([f"`{row.name}`", broker, rounds, *cells], source(origin, with_mode=False)))
    return sourced_table(["Row", "Broker", "Rounds", *columns.values()], lines)


def by_variant(results: Results, rows: Iterable[Row], group: str, head: str) -> str:
    """Returns a line for each variant, with a column for each measure of the group's rows that run only Raudal."""
    rows = [row for row in rows if row.group == group and RAUDAL not in row.variants]
    columns = [(row, measure) for row in rows for measure in row.measures]
    heads = [f"{row.title}: {one.title}" if len(rows) > 1 else one.title for row, one in columns]
    lines = []
    for variant in dict.fromkeys(variant for row in rows for variant in results.variants(row.name)):
        cells = [cell(results.spread(row.name, variant, measure.key)) for row, measure in columns]
        origins = (results.origin(row.name, variant) for row in rows)
        title = f"`{variant}`" if variant.startswith("--") else variant
        lines.append(Line([title, *cells], source(*origins, with_mode="--fsync " not in variant)))
    return sourced_table([head, *heads], lines)


def raudal_alone(results: Results, rows: Iterable[Row], group: str) -> str:
    """Returns a line for each measure of a group's rows, which have no counterpart in Kafka."""
    lines = (
        Line([row.title, measure.title, cell(spread)], source(results.origin(row.name, RAUDAL)))
        for row in rows
        for measure in row.measures
        if row.group == group and (spread := results.spread(row.name, RAUDAL, measure.key))
    )
    return sourced_table(["Workload", "Measure", "Raudal"], lines)


def scaling(results: Results, rows: Iterable[Row]) -> str:
    measures = {"anon_mib": "anonymous memory, MiB", "cpu_us_per_request": "broker CPU, µs per request"}
    lines = (
        growth_line(results, row, row.variants, key, [row.title, title])
        for row in rows
        for key, title in measures.items()
        if row.name in SCALING_ROWS
    )
    return sourced_table(["Step", "Measure", "Before", "After", "Growth"], filter(None, lines))


def between_variants(results: Results, rows: Iterable[Row], heads: list[str]) -> str:
    """Returns a line for each measure of rows that have two variants, with the ratio of the second to the first."""
    lines = (
        growth_line(results, row, row.variants, measure.key, [row.title, measure.title])
        for row in rows
        for measure in row.measures
    )
    return sourced_table(heads, filter(None, lines))


def change_cost(results: Results, rows: Iterable[Row]) -> str:
    rows = (row for row in rows if row.name in CHANGE_COST_ROWS)
    return between_variants(results, rows, ["Step", "Measure", "Before", "After", "Growth"])


def back_ends(results: Results, rows: Iterable[Row]) -> str:
    rows = (row for row in rows if row.group == "io")
    return between_variants(results, rows, ["Workload", "Measure", "io_uring", "Threads", "Ratio"])


def replication_cost(results: Results, rows: Iterable[Row]) -> str:
    lines = (
        growth_line(results, row, (UNREPLICATED, RAUDAL), row.measures[0].key, [row.measures[0].title])
        for row in rows
        if UNREPLICATED in row.variants
    )
    return sourced_table(["Raudal", "One node", "Three nodes", "Growth"], filter(None, lines))


def growth_line(results: Results, row: Row, variants: tuple[str, ...], key: str, titles: list[str]) -> Line | None:
    small, large = (results.spread(row.name, variant, key) for variant in variants)
    if not (small and large and small.median):
        return None
    cells = [*titles, cell(small), cell(large), f"{large.median / small.median:.2f}×"]
    return Line(cells, source(*(results.origin(row.name, variant) for variant in variants)))


def setup(results: Results) -> str:
    """Describes the machine and the brokers. Where the saved runs differ, every value is shown."""
    merged: dict[str, dict[str, None]] = {}
    for one in results.setups():
        for name, value in one.items():
            merged.setdefault(name, {})[value] = None
    return table(["Setup", ""], ([name, "; ".join(values)] for name, values in merged.items()))


def commands(rows: Iterable[Row]) -> str:
    lines = ([f"`{row.name}`", f"`{load.paced()}`"] for row in rows if isinstance(load := row.experiment, Load))
    return table(["Row", "`raudal bench`"], lines)


def measured(results: Results, rows: Iterable[Row] = ROWS) -> dict[str, str]:
    """Returns the tables of measurements, keyed by the name of their marker in the docs."""
    rows = list(rows)

    def of_groups(*groups: str) -> str:
        return comparison(results, (row for row in rows if row.group in groups and not row.kafka_syncs))

    def of_tiering(name: str, head: str) -> str:
        return by_variant(results, (row for row in rows if row.name == name), "tiering", head)

    with_unsynced = (row for row in rows if UNSYNCED in results.variants(row.name))
    return {
        "results": of_groups("produce", "fetch", "latency", "lifecycle"),
        "neither-syncs": comparison(results, with_unsynced, UNSYNCED),
        "both-sync": comparison(results, (row for row in rows if row.kafka_syncs)),
        "details": details(results, rows),
        "extra": of_groups("extra", "scaling"),
        "cross-check": of_groups("java"),
        "tailing": of_groups("tailing", "steady"),
        "compaction": of_groups("compaction"),
        "groups": of_groups("groups"),
        "transactions": of_groups("transactions"),
        "queues": of_groups("queues"),
        "tls": of_groups("tls"),
        "replication": of_groups(*CLUSTER_GROUPS),
        "replication-cost": replication_cost(results, rows),
        "keyed": by_variant(results, rows, "java", "Run"),
        "scaling": scaling(results, rows),
        "lifecycle-scale": raudal_alone(results, rows, "lifecycle-scale"),
        "balancing": raudal_alone(results, rows, "balancing"),
        "growth": change_cost(results, rows),
        "growth-memory": by_variant(results, (row for row in rows if row.name == "growth-memory"), "growth", "Load"),
        "tiering-upload": of_tiering("tiering-upload", "Topic"),
        "tiering-cold": of_tiering("tiering-cold", "Records and server"),
        "tiering-segments": of_tiering("tiering-segments", "Remote segments"),
        "sweep": by_variant(results, rows, "sweep", "Flags"),
        "sweep-journal": by_variant(results, rows, "sweep-journal", "Flags"),
        "sweep-disk": by_variant(results, rows, "sweep-disk", "Flags"),
        "io": back_ends(results, rows),
    }


def every(results: Results) -> dict[str, str]:
    return measured(results) | {"headline": headline(results), "setup": setup(results), "commands": commands(ROWS)}
