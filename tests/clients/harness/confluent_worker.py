"""A worker, as harness/workers.py describes it, with the confluent-kafka client."""

import os
import select
import sys
import time
from collections.abc import Iterable

from confluent_kafka import AcknowledgeType, KafkaException, Message, ShareConsumer

from harness.deliveries import verdict

WORK_S = 0.02
"""How long a worker holds the records of one poll."""


def poll(consumer: ShareConsumer) -> list[Message]:
    try:
        return list(consumer.poll(0.1))
    except KafkaException as failure:
        # The library also raises errors that it recovers from, as when a node is away.
        if failure.args[0].fatal():
            raise
        print(failure, file=sys.stderr)
        return []


def main(name: str, bootstrap: str, group: str, topic: str, *settings: str) -> None:
    def report(lines: Iterable[str]) -> None:
        os.write(sys.stdout.fileno(), "".join(f"{name} {line}\n" for line in lines).encode())

    basics = {"client.id": name, "bootstrap.servers": bootstrap, "group.id": group, "log_level": 2}
    basics["share.acknowledgement.mode"] = "explicit"
    report(["started"])
    with ShareConsumer(basics | dict(setting.split("=", 1) for setting in settings)) as consumer:
        consumer.subscribe([topic])
        while not select.select([sys.stdin], [], [], 0)[0]:
            if not (messages := poll(consumer)):
                continue
            assert not any(message.error() for message in messages), [message.error() for message in messages]
            report(f"got {it.partition()} {it.offset()} {it.delivery_count()}" for it in messages)
            time.sleep(WORK_S)
            verdicts = [(it, verdict(it.offset(), it.delivery_count())) for it in messages]
            report(f"sends {it.partition()} {it.offset()} {sent}" for it, sent in verdicts)
            for message, sent in verdicts:
                consumer.acknowledge(message, AcknowledgeType[sent.upper()])
            answered = {it.partition for it, error in consumer.commit_sync().items() if error is None}
            partitions = {message.partition() for message in messages}
            report(f"{'answered' if index in answered else 'failed'} {index}" for index in partitions)


if __name__ == "__main__":
    main(*sys.argv[1:])
