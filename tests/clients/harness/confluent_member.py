"""A group member, as harness/group.py describes it, with the confluent-kafka client."""

import os
import select
import sys
from contextlib import closing

from confluent_kafka import Consumer


def main(name: str, bootstrap: str, group: str, topic: str, *settings: str) -> None:
    basics = {"client.id": name, "bootstrap.servers": bootstrap, "group.id": group, "auto.offset.reset": "earliest"}
    with closing(Consumer(basics | dict(setting.split("=", 1) for setting in settings))) as consumer:
        consumer.subscribe([topic])
        while not select.select([sys.stdin], [], [], 0)[0]:
            for message in consumer.consume(100, 0.1):
                assert message.error() is None, message.error()
                line = f"{name} read {message.offset()} {message.topic()}-{message.partition()}\n"
                os.write(sys.stdout.fileno(), line.encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
