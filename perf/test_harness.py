"""Tests the parts of the harness that decide what is run and what is reported."""

import sys
from pathlib import Path

import pytest

from harness import clients, groups, plots, tables, transactions
from harness.brokers import override, shard_counters
from harness.measure import schedule
from harness.options import MeasurementError
from harness.replication import UNREPLICATED, with_broker_cpu
from harness.report import rewrite
from harness.results import Results, Spread
from harness.rows import ROWS, tls_warmers, warmers


def test_a_later_run_replaces_only_what_it_measures(tmp_path: Path) -> None:
    path = tmp_path / "results.json"
    for value in (1, 9, 2):
        for variant in ("kafka", "raudal"):
            Results(path).add("first", {"CPU": "a"}, "e2e", variant, {"x": value})
    Results(path).add("second", {"CPU": "b"}, "e2e", "raudal", {"x": 5})
    assert Results(path).spread("e2e", "kafka", "x") == Spread(2, 1, 9)
    assert Results(path).spread("e2e", "raudal", "x") == Spread(5, 5, 5)
    assert "| CPU | a; b |" in tables.setup(Results(path))


def test_a_failure_leaves_no_stale_figure(tmp_path: Path) -> None:
    results = Results(tmp_path / "results.json")
    results.add("first", {}, "e2e", "raudal", {"x": 1})
    results.add("second", {}, "e2e", "raudal", None)
    assert results.spread("e2e", "raudal", "x") is None


def test_targets_are_judged_in_the_direction_of_their_measure(tmp_path: Path) -> None:
    results = Results(tmp_path / "results.json")
    for variant, cost, rate in (("kafka", 80, 100), ("raudal", 8, 1100)):
        sample = {"cpu_us_per_request": cost, "requests_per_s": rate, "mb_per_s": rate}
        for row in ("produce-small", "produce-synced"):
            results.add("run", {}, row, variant, sample)
    _, _, small, synced = tables.every(results)["targets"].splitlines()
    assert small.endswith("| 80 | 8 | 10.0× | 8×, met |")
    assert synced.endswith("| 100 | 1,100 | 11.0× | 12×, **missed** |")
    assert [path.name for path in plots.draw(results, tmp_path)] == ["throughput.svg", "efficiency.svg"]


@pytest.mark.parametrize(("row", "table"), [("commits", "groups"), ("transactions", "transactions")])
def test_a_coordinator_has_one_table_for_all_its_measures(tmp_path: Path, row: str, table: str) -> None:
    results = Results(tmp_path / "results.json")
    for variant, rate in (("kafka", 100), ("raudal", 600)):
        results.add("run", {}, row, variant, {"commits_per_cpu_s": rate, "requests_per_s": rate})
    by_name = tables.every(results)
    _, _, per_cpu, per_second = by_name[table].splitlines()
    assert per_cpu.endswith("| 100 | 600 | 6.0× | 5×, met |")
    assert per_second.endswith("| 6.0× | – |")
    assert not by_name["targets"]
    assert not by_name["extra"]


def test_kafka_spends_its_warm_up_on_what_will_be_measured() -> None:
    assert warmers([row for row in ROWS if row.group == "groups"]) == [groups.commit_for]
    assert warmers([row for row in ROWS if row.group == "transactions"]) == [transactions.transact_for]
    assert groups.commit_for not in warmers([ROWS[0]])


def test_tls_has_a_warm_up_and_a_table_of_its_own(tmp_path: Path) -> None:
    rows = [row for row in ROWS if row.group == "tls"]
    assert (len(tls_warmers(list(ROWS))), warmers(rows)) == (2, [])
    results = Results(tmp_path / "results.json")
    for row, cost in zip(rows, (3, 4), strict=True):
        results.add("run", {}, row.name, "kafka", {"cpu_s_per_gib": 9})
        results.add("run", {}, row.name, "raudal", {"cpu_s_per_gib": cost})
    by_name = tables.every(results)
    _, _, produce, fetch = by_name["tls"].splitlines()
    assert produce.endswith("| 3×, met |")
    assert fetch.endswith("| 3×, **missed** |")
    assert not by_name["targets"]


def follow(script: str) -> dict[str, float]:
    with clients.running([sys.executable, "-c", script]) as workload:
        sample = workload.report()
        workload.go_on()
    return sample


def test_a_workload_counts_only_if_its_last_checks_pass() -> None:
    reports = """print('{"commits": 3}', flush=True); input()"""
    assert follow(reports) == {"commits": 3}
    for script in (f"{reports}; exit('lost'.upper())", "exit('lost'.upper())"):
        with pytest.raises(MeasurementError, match="LOST"):
            follow(script)


def test_the_brokers_swap_places_each_round() -> None:
    order = [variant for _, _, variant in schedule([ROWS[0]], ["kafka", "raudal"], None)]
    assert order == ["kafka", "raudal", "raudal", "kafka", "kafka", "raudal"]


def test_the_kafka_cluster_takes_all_its_turns_at_once_with_the_kills_last() -> None:
    rows = [row for row in ROWS if row.name in ("failover", "replicated-latency", "idle-partitions")]
    order = [(row.name, variant) for _, row, variant in schedule(rows, ["kafka", "raudal"], 2)]
    turns = [(row, variant) for variant in ("kafka", "raudal") for row in ("replicated-latency", "failover")]
    assert order == [turn for turn in [("idle-partitions", "raudal"), *turns] for _ in range(2)]


def test_a_failover_is_judged_by_its_slowest_round(tmp_path: Path) -> None:
    results = Results(tmp_path / "results.json")
    for resume_s, verdict in ((2, "met"), (3, "met"), (3.5, "**missed**")):
        results.add("run", {}, "failover", "raudal", {"resume_s": resume_s})
        assert tables.every(results)["replication"].endswith(f"| at most 3, {verdict} |")


def test_three_copies_are_judged_against_kafka_and_against_one_copy(tmp_path: Path) -> None:
    results = Results(tmp_path / "results.json")
    for variant, cost in (("kafka", 80), ("raudal", 10), (UNREPLICATED, 2)):
        results.add("run", {}, "replicated-16k", variant, {"cpu_s_per_gib": cost})
    by_name = tables.every(results)
    assert by_name["replication"].endswith("| 80 | 10 | 8.0× | 5×, met |")
    assert by_name["replication-cost"].endswith("| 2 | 10 | 5.00× | 4×, **missed** |")


def test_the_cpu_of_all_nodes_replaces_that_of_the_first() -> None:
    report = {"duration_s": 4, "produced": {"requests": 1000}, "broker": {"cpu_s": 1}}
    assert with_broker_cpu(report, 3)["broker"] == {"cpu_s": 3, "cores": 0.75, "cpu_us_per_request": 3000}


def test_rewriting_keeps_the_prose_and_is_repeatable() -> None:
    page = rewrite("a\n<!-- perf:x -->old<!-- /perf:x -->\nb", {"x": "new"})
    assert page == "a\n<!-- perf:x -->\n\nnew\n\n<!-- /perf:x -->\nb"
    assert rewrite(page, {"x": "new"}) == page


def test_a_later_serve_flag_wins_but_settings_add_up() -> None:
    merged = override(["--fsync", "never", "--set", "a=1"], ["--fsync=always", "--set", "b=2"])
    assert merged == ["--set", "a=1", "--fsync", "always", "--set", "b=2"]


def test_counters_add_up_over_the_shards() -> None:
    log = "T INFO shard stopped shard=0 requests=2\nT INFO shard stopped shard=1 requests=3\n"
    assert shard_counters(log) == {"requests": 5}
    with pytest.raises(MeasurementError):
        shard_counters("T INFO ready\n")
