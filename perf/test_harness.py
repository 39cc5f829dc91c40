"""Tests the parts of the harness that decide what is run and what is reported."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness import clients, disk, groups, plots, tables, transactions
from harness.brokers import Raudal, override, shard_counters
from harness.lab import Lab
from harness.measure import chosen_rows, options_from, parse_args, schedule
from harness.options import MeasurementError
from harness.replication import UNREPLICATED, with_broker_cpu
from harness.report import rewrite
from harness.results import Origin, Results, Sample, Spread
from harness.rows import ROWS, tls_warmers, warmers
from harness.variants import BASELINE, KAFKA, RAUDAL, UNSYNCED, fsync_mode


def save(results: Results, row: str, variant: str, sample: Sample) -> None:
    fsync = {KAFKA: None, UNSYNCED: "never", BASELINE: "never"}.get(variant, "always")
    results.add("run", {"Raudal": "commit new"}, row, variant, sample, fsync)


def body(table: str) -> list[str]:
    return [line for line in table.splitlines() if line.startswith("|")][2:]


def test_a_later_run_replaces_only_what_it_measures(tmp_path: Path) -> None:
    path = tmp_path / "results.json"
    for value in (1, 9, 2):
        for variant in ("kafka", "raudal"):
            Results(path).add("first", {"CPU": "a"}, "e2e", variant, {"x": value}, None)
    Results(path).add("second", {"CPU": "b"}, "e2e", "raudal", {"x": 5}, None)
    assert Results(path).spread("e2e", "kafka", "x") == Spread(2, 1, 9)
    assert Results(path).spread("e2e", "raudal", "x") == Spread(5, 5, 5)
    assert "| CPU | a; b |" in tables.setup(Results(path))


def test_a_failure_leaves_no_stale_figure(tmp_path: Path) -> None:
    results = Results(tmp_path / "results.json")
    results.add("first", {}, "e2e", "raudal", {"x": 1}, None)
    results.add("second", {}, "e2e", "raudal", None, None)
    assert results.spread("e2e", "raudal", "x") is None


def test_each_durability_has_its_table_and_ratios_follow_their_measure(tmp_path: Path) -> None:
    results = Results(tmp_path / "results.json")
    for variant, cost, rate in ((KAFKA, 80, 100), (RAUDAL, 8, 1100), (UNSYNCED, 4, 1200)):
        sample = {"cpu_us_per_request": cost, "requests_per_s": rate, "mb_per_s": rate}
        for row in ("produce-small", "produce-synced"):
            save(results, row, variant, sample)
    by_name = tables.every(results)
    cpu, throughput = body(by_name["results"])
    assert cpu.endswith("| 80 | 8 | 10.0× |")
    assert throughput.endswith("| 100 | 1,100 | 11.0× |")
    assert by_name["results"].endswith("Raudal was measured at commit new with `--fsync always`.")
    assert body(by_name["neither-syncs"])[0].endswith("| 80 | 4 | 20.0× |")
    (synced,) = body(by_name["both-sync"])
    assert synced.endswith("| 100 with `flush.messages=1` | 1,100 | 11.0× |")
    assert body(by_name["headline"]) == [cpu, synced]
    assert [path.name for path in plots.draw(results, tmp_path)] == ["throughput.svg", "efficiency.svg"]


def test_figures_of_another_mode_are_named_and_kept_out_of_the_headline(tmp_path: Path) -> None:
    path = tmp_path / "results.json"
    series = {"run": "old", "samples": [{"cpu_s_per_gib": 2, "restart_s": 1, "mb_per_s": 1}]}
    modes = {"fetch-16k": "never", "restart": "interval"}
    rows = {row: {KAFKA: series | {"fsync": None}, RAUDAL: series | {"fsync": mode}} for row, mode in modes.items()}
    path.write_text(json.dumps({"setups": {"old": {"Raudal": "commit old"}}, "rows": rows}))
    save(Results(path), "start", RAUDAL, {"start_s": 1})
    results = Results(path)
    by_name = tables.every(results)
    fetch, _, start, restart = body(by_name["results"])
    assert fetch.endswith("| commit old with `--fsync never` |")
    assert start.endswith("| commit new with `--fsync always` |")
    assert restart.endswith("| commit old with `--fsync interval` |")
    assert len(body(by_name["headline"])) == 2
    assert "Fetch" not in by_name["headline"]
    assert plots.draw(results, tmp_path) == []


def test_a_row_forgets_the_variants_that_it_no_longer_has(tmp_path: Path) -> None:
    results = Results(tmp_path / "results.json")
    for variant in ("--gone", "--kept"):
        save(results, "disk-burst", variant, {"mb_per_s": 1})
    results.retain("disk-burst", ("--kept",))
    assert results.variants("disk-burst") == ["--kept"]
    assert results.origin("disk-burst", "--kept") == Origin("commit new", "always")


def test_each_variant_runs_its_own_binary_in_its_own_mode(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    new, old = tmp_path / "new", tmp_path / "old"
    for binary in (new, old):
        binary.write_text("#!/bin/sh\necho '  --fsync <MODE>'; echo '    When to sync [default: always]'")
        binary.chmod(0o755)
    flags = f"--binary {new} --baseline {old} --work-dir {tmp_path} --rows e2e,start --broker-cpus 0 --load-cpus 1"
    monkeypatch.setattr(sys, "argv", ["perf/run", *flags.split()])
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr("os.sync", lambda: None)
    args = parse_args()
    assert [row.variants for row in chosen_rows(args)] == [(KAFKA, RAUDAL, UNSYNCED, BASELINE), (KAFKA, RAUDAL)]
    options = options_from(args)
    for variant, binary, mode in ((RAUDAL, new, "always"), (UNSYNCED, new, "never"), (BASELINE, old, "never")):
        with Lab(options, [], [], []).new_broker(variant) as broker:
            assert isinstance(broker, Raudal)
            assert broker.command()[0] == str(binary)
            assert broker.flags == ([] if variant == RAUDAL else ["--fsync", "never"])
        assert fsync_mode(variant, options) == mode
    assert fsync_mode(RAUDAL, replace(options, serve_args=["--fsync=interval"])) == "interval"


def test_the_baseline_is_compared_with_raudal_that_does_not_sync(tmp_path: Path) -> None:
    results, baseline = Results(tmp_path / "results.json"), Results(tmp_path / "baseline.json")
    save(results, "produce-small", RAUDAL, {"cpu_us_per_request": 9})
    save(results, "produce-small", UNSYNCED, {"cpu_us_per_request": 4})
    save(baseline, "produce-small", BASELINE, {"cpu_us_per_request": 5})
    assert tables.against_baseline(results, baseline, ROWS).endswith("| 5 | 4 | 1.25× |")


@pytest.mark.parametrize(
    ("mb_per_s", "ending"), [(100, "| 90 | 9 | 10.0× |"), (40, "| fell behind the rate | 9 | – |")]
)
def test_latencies_are_compared_only_if_kafka_held_the_rate(tmp_path: Path, mb_per_s: int, ending: str) -> None:
    results = Results(tmp_path / "results.json")
    save(results, "steady", KAFKA, {"e2e_p99_ms": 90, "mb_per_s": mb_per_s})
    save(results, "steady", RAUDAL, {"e2e_p99_ms": 9, "mb_per_s": 100})
    assert body(tables.every(results)["tailing"])[0].endswith(ending)


def test_the_bare_write_is_timed_and_shown_beside_the_latency(tmp_path: Path) -> None:
    sample = disk.bare_synced_write(tmp_path, duration_s=0.005)
    assert not any(tmp_path.iterdir())
    if not sample:
        pytest.skip("this file system refuses direct I/O")
    results = Results(tmp_path / "results.json")
    save(results, "e2e", RAUDAL, sample)
    (line,) = body(tables.every(results)["results"])
    assert "a synced write of 4 KiB" in line


@pytest.mark.parametrize(("row", "table"), [("commits", "groups"), ("transactions", "transactions")])
def test_a_coordinator_has_one_table_for_all_its_measures(tmp_path: Path, row: str, table: str) -> None:
    results = Results(tmp_path / "results.json")
    for variant, rate in (("kafka", 100), ("raudal", 600)):
        save(results, row, variant, {"commits_per_cpu_s": rate, "requests_per_s": rate})
    by_name = tables.every(results)
    per_cpu, per_second = body(by_name[table])
    assert per_cpu.endswith("| 100 | 600 | 6.0× |")
    assert per_second.endswith("| 6.0× |")
    assert not by_name["results"]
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
        save(results, row.name, "kafka", {"cpu_s_per_gib": 9})
        save(results, row.name, "raudal", {"cpu_s_per_gib": cost})
    by_name = tables.every(results)
    produce, fetch = body(by_name["tls"])
    assert produce.endswith("| 3.0× |")
    assert fetch.endswith("| 2.2× |")
    assert not by_name["results"]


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
    assert order == [KAFKA, RAUDAL, UNSYNCED, UNSYNCED, RAUDAL, KAFKA, KAFKA, RAUDAL, UNSYNCED]


def test_the_kafka_cluster_takes_all_its_turns_at_once_with_the_kills_last() -> None:
    rows = [row for row in ROWS if row.name in ("failover", "replicated-latency", "idle-partitions")]
    order = [(row.name, variant) for _, row, variant in schedule(rows, ["kafka", "raudal"], 2)]
    turns = [(row, variant) for variant in ("kafka", "raudal") for row in ("replicated-latency", "failover")]
    assert order == [turn for turn in [("idle-partitions", "raudal"), *turns] for _ in range(2)]


def test_three_copies_are_compared_with_kafka_and_with_one_copy(tmp_path: Path) -> None:
    results = Results(tmp_path / "results.json")
    for variant, cost in (("kafka", 80), ("raudal", 10), (UNREPLICATED, 2)):
        save(results, "replicated-16k", variant, {"cpu_s_per_gib": cost})
    by_name = tables.every(results)
    assert body(by_name["replication"])[0].endswith("| 80 | 10 | 8.0× |")
    assert body(by_name["replication-cost"])[0].endswith("| 2 | 10 | 5.00× |")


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
