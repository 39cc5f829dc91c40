"""`raudal log import` adopts what a real Kafka wrote, and its clients go on where they were."""

import hashlib
import json
import subprocess
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import pytest
from confluent_kafka import OFFSET_BEGINNING, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ConfigResource,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from harness import admin
from harness.builds import Command
from harness.commands import kafka_tool, run
from harness.confluent import Confluent, open_consumer
from harness.group import CONSUMER, EAGER, QUICK_REBALANCES, Group
from harness.journal import Offsets, records_between
from harness.kafka import kafka_in
from harness.log import Log
from harness.node import MAX_SHARDS, PARTITIONS, Node
from harness.ports import free_ports
from harness.records import CODECS, Record, sample_records
from harness.segments import batches_in, log_files
from harness.waiting import DEADLINE_S, wait_until

HOUR_MS = 3_600_000
KAFKA_SETTINGS = (
    "log.cleaner.backoff.ms=100",
    "log.cleaner.dedupe.buffer.size=8388608",
    "log.initial.task.delay.ms=100",
    "group.initial.rebalance.delay.ms=0",
    "offsets.topic.num.partitions=3",
    "transaction.state.log.num.partitions=2",
    "metadata.log.max.record.bytes.between.snapshots=2048",
    "log.retention.hours=720",
    "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users=User:ANONYMOUS",
)
TOPICS = ("compacted", "compressed", "transactional", "trimmed")
ISOLATIONS = ("read_committed", "read_uncommitted")


def write_compacted(bootstrap: str, directory: Path) -> None:
    """Writes a topic in which compaction removes whole batches at the start and in the middle, and thins out others."""
    start_ms = int(time.time() * 1000) - 10 * HOUR_MS
    log = Log(bootstrap, "compacted", {"segment.ms": str(HOUR_MS), "min.cleanable.dirty.ratio": "0.01"}, "lz4")
    keys = (range(50), range(50), range(50, 99), range(50, 99), range(0, 99, 2), range(0, 99, 7), range(100, 101))
    for version, some in enumerate(keys):
        # The last version rolls a new segment, and the version before it consists of tombstones.
        timestamp_ms, value = start_ms + version // 6 * 2 * HOUR_MS, None if version == 5 else b"%d" % version * 40
        log.append([Record(b"%d" % key, value, (("hop", b"1"),), timestamp_ms) for key in some])
    log.alter("cleanup.policy", "compact")
    wait_until(lambda: len(log.read(0)[0]) == 100, "Kafka to compact")
    (kept,) = [logs for data in directory.glob("data*") if (logs := log_files(data, "compacted", 0))]
    assert batches_in(kept[0])[0].base_offset > 0, "Kafka left no gap"


def write_transactions(bootstrap: str) -> Producer:
    """Returns the producer, whose last transaction is still open. Each transaction commits its number as an offset."""
    admin.create_topic(bootstrap, "transactional", settings={"retention.ms": "-1", "compression.type": "zstd"})
    producer = Producer({"bootstrap.servers": bootstrap, "transactional.id": "copier"})
    producer.init_transactions(DEADLINE_S)
    with closing(open_consumer(bootstrap, {"group.id": "copiers"})) as consumer:
        for number, outcome in enumerate(("committed", "aborted", "committed", "aborted", "open")):
            producer.begin_transaction()
            for partition in range(PARTITIONS):
                producer.produce("transactional", outcome, partition=partition)
            offsets = [TopicPartition("compressed", 0, number)]
            producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata(), DEADLINE_S)
            assert producer.flush(DEADLINE_S) == 0
            if outcome != "open":
                (producer.commit_transaction if outcome == "committed" else producer.abort_transaction)(DEADLINE_S)
    return producer


def restrict_access(bootstrap: str) -> None:
    """The user ann may use the topics that start with `comp`, apart from `compacted`, and has a quota."""
    client = AdminClient({"bootstrap.servers": bootstrap})
    user = UserScramCredentialUpsertion("ann", ScramCredentialInfo(ScramMechanism.SCRAM_SHA_256, 4096), b"pw")
    client.alter_user_scram_credentials([user])["ann"].result(DEADLINE_S)
    acls = [
        AclBinding(ResourceType.TOPIC, name, pattern, "User:ann", "*", AclOperation.ALL, permission)
        for name, pattern, permission in (
            ("comp", ResourcePatternType.PREFIXED, AclPermissionType.ALLOW),
            ("compacted", ResourcePatternType.LITERAL, AclPermissionType.DENY),
        )
    ]
    for created in client.create_acls(acls).values():
        created.result(DEADLINE_S)
    quota = ("--entity-type", "users", "--entity-name", "ann", "--add-config", "consumer_byte_rate=123456")
    kafka_tool("ConfigCommand", "--bootstrap-server", bootstrap, "--alter", *quota)


def topics_seen_by_ann(bootstrap: str) -> set[str]:
    login = {"sasl.mechanism": "SCRAM-SHA-256", "sasl.username": "ann", "sasl.password": "pw"}
    client = AdminClient({"bootstrap.servers": bootstrap, "security.protocol": "SASL_PLAINTEXT", **login})
    return set(client.list_topics(timeout=DEADLINE_S).topics)


def contents(bootstrap: str, isolation: str) -> list[tuple[object, ...]]:
    settings = {"isolation.level": isolation, "enable.partition.eof": True, "fetch.wait.max.ms": 10}
    with closing(open_consumer(bootstrap, settings)) as consumer:
        consumer.assign([TopicPartition(topic, it, OFFSET_BEGINNING) for topic in TOPICS for it in range(PARTITIONS)])
        found, unfinished = [], len(TOPICS) * PARTITIONS
        while unfinished:
            it = consumer.poll(DEADLINE_S)
            assert it is not None, f"a {isolation} consumer never reached the end"
            if it.error():
                assert it.error().code() == KafkaError._PARTITION_EOF
                unfinished -= 1
            else:
                found.append(
                    (it.topic(), it.partition(), it.offset(), it.timestamp(), it.key(), it.value(), it.headers())
                )
    return sorted(found)


def descriptions(bootstrap: str) -> dict[str, object]:
    """Each topic's id, its own settings, and its retention from whatever source."""
    client = AdminClient({"bootstrap.servers": bootstrap})
    answers = client.describe_configs([ConfigResource(ConfigResource.Type.TOPIC, topic) for topic in TOPICS])
    return {
        resource.name: (
            admin.topic_id(bootstrap, resource.name),
            {
                name: entry.value
                for name, entry in answer.result(DEADLINE_S).items()
                if entry.source == 1 or name == "retention.ms"
            },
        )
        for resource, answer in answers.items()
    }


def ends(bootstrap: str) -> Offsets:
    return {f"compressed-{index}": end for index, end in enumerate(admin.end_offsets(bootstrap, "compressed"))}


def fingerprint(paths: Iterable[Path]) -> dict[Path, object]:
    return {
        path: (path.stat().st_ctime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).digest()) for path in paths
    }


@pytest.mark.timeout(300)
def test_an_imported_kafka_reads_back_the_same_and_its_clients_go_on(
    unstarted_node: Node, java_member: Command, scratch: Path
) -> None:
    node, source, client = unstarted_node, scratch / "kafka", Confluent()
    log_dirs, metadata_dir = f"{source}/data,{source}/data-2", source / "metadata"
    command = [node.binary, "log", "import", log_dirs, "--metadata-dir", metadata_dir, "--data-dir", node.data_dir]
    with kafka_in(source, *KAFKA_SETTINGS, f"log.dirs={log_dirs}", f"metadata.log.dir={metadata_dir}") as kafka:
        client.create(kafka.bootstrap, "compressed")
        for codec in CODECS:
            client.produce(kafka.bootstrap, "compressed", codec, sample_records(200))
        with closing(Group(kafka.bootstrap, "readers", "compressed", source)) as group:
            group.join(java_member, *CONSUMER)
            write_compacted(kafka.bootstrap, source)
            trimmed = Log(kafka.bootstrap, "trimmed", {})
            trimmed.append(sample_records(30))
            assert trimmed.delete_before(12) == 12
            # For this Kafka stores a record that clears the topic's eligible replicas.
            trimmed.alter("min.insync.replicas", 1)
            open_producer = write_transactions(kafka.bootstrap)
            restrict_access(kafka.bootstrap)
            group.settle(committed := ends(kafka.bootstrap))
            group.leave(*group.members)
        client.produce(kafka.bootstrap, "compressed", "none", sample_records(40))
        before = [descriptions(kafka.bootstrap), *(contents(kafka.bootstrap, it) for it in ISOLATIONS)]
        epochs = admin.leader_epochs(kafka.bootstrap, "compressed")
        assert b"Kafka is running" in subprocess.run(command, capture_output=True, check=False).stderr
        del open_producer, trimmed
        kafka.stop()
    assert list(metadata_dir.glob("*/*[1-9]*.checkpoint")), "Kafka took no snapshot"
    untouched = fingerprint(source.rglob("*"))

    command += ["--config", source / "server.properties"]
    printed = [json.loads(line) for line in run(*command, "--json").splitlines()]
    with_login = f"127.0.0.1:{free_ports(MAX_SHARDS)[0]}"
    node.start(*QUICK_REBALANCES, f"--listener=SASL_PLAINTEXT://{with_login}", "--acls", "--superuser=ANONYMOUS")

    warnings = {line["warning"]["problem"]: line["warning"]["count"] for line in printed if "warning" in line}
    assert warnings == {"aborted transactions that were still open": PARTITIONS + 1}
    assert topics_seen_by_ann(with_login) == {"compressed"}
    assert b"123456" in run(node.binary, "user", "quota", "list", "--json", "--bootstrap", node.bootstrap)
    with closing(Group(node.bootstrap, "readers", "compressed", scratch)) as group:
        group.join(java_member, *EAGER)
        assert [descriptions(node.bootstrap), *(contents(node.bootstrap, it) for it in ISOLATIONS)] == before
        assert [row[5] for row in before[1] if row[0] == "transactional"] == [b"committed"] * 2 * PARTITIONS
        assert Group(node.bootstrap, "copiers", "compressed", scratch).committed() == {"compressed-0": 2}
        assert min(admin.leader_epochs(node.bootstrap, "compressed")) > max(epochs)
        group.settle(ends(node.bootstrap))
        assert group.journal.reads() == records_between(committed, ends(node.bootstrap))
        assert len(group.journal.reads()) == 40

    # With an id that Kafka had handed out, these would be taken for retries of that producer's batches, or fenced.
    producer = Producer({"bootstrap.servers": node.bootstrap, "enable.idempotence": True})
    sent = [(topic, partition, b"new-%d" % n) for topic in TOPICS for partition in range(PARTITIONS) for n in range(50)]
    for topic, partition, key in sent:
        producer.produce(topic, b"after", key, partition=partition)
    assert producer.flush(DEADLINE_S) == 0
    del producer
    assert [(*row[:2], row[4]) for row in contents(node.bootstrap, "read_committed") if row[5] == b"after"] == sent
    node.stop()
    run(node.binary, "log", "verify", node.data_dir)
    assert fingerprint(source.rglob("*")) == untouched
