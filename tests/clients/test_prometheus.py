"""promtool and a real Prometheus, on the metrics of a loaded cluster and on the files under deploy/."""

import json
import re
import subprocess
from contextlib import closing
from pathlib import Path

from harness.admin import create_topic, end_offsets
from harness.cluster import Cluster
from harness.commands import run
from harness.node import PARTITIONS
from harness.prometheus import DEPLOY, Prometheus, get
from harness.traffic import VALUE, Traffic, commit

AWKWARD_GROUP = '<script>"\\ñ'


def grafana_queries() -> list[str]:
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    variables = {"$job": "raudal", "$instance": ".*", "$__rate_interval": "5m"}
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [re.sub(r"\$\w+", lambda variable: variables[variable[0]], query) for query in queries]


def test_promtool_accepts_the_rules_and_each_has_a_test() -> None:
    run("promtool", "check", "rules", "--lint-fatal", DEPLOY / "alerts.yml")
    run("promtool", "test", "rules", DEPLOY / "alerts.test.yml")
    declared = re.findall(r"alert: (\w+)", (DEPLOY / "alerts.yml").read_text())
    assert declared
    assert declared == re.findall(r'alertname="(\w+)"', (DEPLOY / "alerts.test.yml").read_text())


def test_prometheus_scrapes_figures_that_match_the_load(unstarted_cluster: Cluster, scratch: Path) -> None:
    cluster = unstarted_cluster
    cluster.found("--set", "offsets.topic.num.partitions=6")
    targets = [node.http for node in cluster.nodes.values()]
    with closing(Prometheus(scratch, targets)) as prometheus:
        create_topic(cluster.bootstrap, "orders")
        cluster.wait_until_whole("orders")
        commit(cluster.bootstrap, AWKWARD_GROUP, "orders", [0] * PARTITIONS)
        queue = ("workers", "--create", "--share", "--topic", "orders", "--to", "earliest")
        run(cluster.nodes[1].binary, "group", "reset-offsets", *queue, "--bootstrap", cluster.bootstrap)
        prometheus.wait_for("count(raudal_node_info)", 3)
        with closing(Traffic(cluster.bootstrap, "orders", "readers")) as traffic:
            prometheus.wait_for("sum(rate(raudal_fetched_records_total[1m])) > bool 100", 1)
            prometheus.wait_for('raudal_group_members{group="readers"}', 1)
            for target in targets:
                check = ["promtool", "check", "metrics"]
                checked = subprocess.run(check, input=get(target, "/metrics"), capture_output=True, check=False)
                assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")

        records = traffic.produced
        assert sum(end_offsets(cluster.bootstrap, "orders")) == records
        awkward = f"{{group={json.dumps(AWKWARD_GROUP, ensure_ascii=False)}}}"
        for query, expected in {
            "sum(raudal_produced_records_total)": records,
            'sum(raudal_topic_fetched_records_total{topic="orders"})': records,
            'sum(raudal_partition_high_watermark{topic="orders"})': 3 * records,
            "sum(raudal_fetched_bytes_total) / sum(raudal_produced_bytes_total)": 1,
            'sum(raudal_topic_size_bytes{topic="orders"}) / sum(raudal_produced_bytes_total)': 3,
            "sum(raudal_replication_sent_bytes_total) / sum(raudal_replication_received_bytes_total)": 1,
            f"raudal_group_lag_records{awkward}": records,
            f"raudal_group_lag_seconds{awkward} > bool 0": 1,
            'raudal_group_lag_records{group="readers"} + raudal_group_lag_seconds': 0,
            'sum(raudal_queue_backlog_records{group="workers"})': records,
            "count(rate(raudal_queue_redeliveries_total[5m]))": PARTITIONS,
            "sum(raudal_quorum_is_leader)": 1,
            "min(histogram_quantile(0.5, raudal_fsync_duration_seconds_bucket) > bool 0)": 1,
            'sum(raudal_request_duration_seconds_bucket{le="+Inf"}) / sum(raudal_request_duration_seconds_count)': 1,
        }.items():
            prometheus.wait_for(query, expected)
        [stored_bytes] = prometheus.values("sum(raudal_produced_bytes_total)")
        cluster.nodes[1].wait_for_segments()
        on_disk = sum(file.stat().st_size for file in cluster.nodes[1].data_dir.glob("orders-*/*.log"))
        assert records * len(VALUE) < stored_bytes == on_disk

        served = set(prometheus.api("label/__name__/values"))
        used = set(
            re.findall(r"raudal_\w+", "".join((DEPLOY / it).read_text() for it in ("alerts.yml", "grafana.json")))
        )
        assert len(used) > 30
        # Only a node with TLS has a certificate.
        assert used - served == {"raudal_certificate_expiry_time_seconds"}
        assert [query for query in grafana_queries() if not prometheus.values(query)] == []
        [group] = prometheus.api("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}

        cluster.nodes[3].kill()
        for alert in ("RaudalNodeDown", "RaudalUnderReplicated"):
            prometheus.wait_for(f'max(ALERTS{{alertname="{alert}"}})', 1)
