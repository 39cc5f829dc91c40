"""librdkafka commits transactions right through a backup, and reads the restored topics."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from confluent_kafka import Producer

from harness import admin
from harness.commands import run
from harness.node import Node
from harness.transactions import NODE_FLAGS, Reader
from harness.waiting import DEADLINE_S

TOPICS = ("debits", "credits")
COMMITS_BEFORE_BACKUP = 3


def write(producer: Producer, key: str, number: int) -> None:
    """Begins a transaction, and writes one record to each topic."""
    producer.begin_transaction()
    for topic in TOPICS:
        producer.produce(topic, str(number), key)
    assert producer.flush(DEADLINE_S) == 0


def start_producer(node: Node, name: str) -> Producer:
    producer = Producer({"bootstrap.servers": node.bootstrap, "transactional.id": name})
    producer.init_transactions(DEADLINE_S)
    for topic in TOPICS:
        producer.list_topics(topic, DEADLINE_S)
    return producer


def test_a_read_committed_consumer_sees_whole_transactions_after_a_restore(
    unstarted_node: Node, binary: Path, scratch: Path
) -> None:
    source = unstarted_node
    source.start(*NODE_FLAGS)
    url = f"file://{scratch}/backups"
    for topic in TOPICS:
        admin.create_topic(source.bootstrap, topic, 1)
    unfinished, busy = start_producer(source, "unfinished"), start_producer(source, "busy")
    write(unfinished, "open", 0)
    with ThreadPoolExecutor() as pool:
        backup, committed = None, 0
        while not (backup and backup.done()):
            write(busy, "committed", committed)
            busy.commit_transaction(DEADLINE_S)
            committed += 1
            if committed == COMMITS_BEFORE_BACKUP:
                backup = pool.submit(run, binary, "backup", "create", "--to", url, "--bootstrap", source.bootstrap)
        backup.result()

    with closing(Node(binary, scratch / "restored")) as restored:
        restored.start(shards=1)
        run(binary, "backup", "restore", "--from", url, "--bootstrap", restored.bootstrap)
        found = []
        for topic in TOPICS:
            with closing(Reader(restored.bootstrap, topic)) as reader:
                found.append(reader.read_to_end())
    count = len(found[0]["committed"])
    assert COMMITS_BEFORE_BACKUP <= count <= committed
    assert found == [{"committed": list(range(count))}] * len(TOPICS)
