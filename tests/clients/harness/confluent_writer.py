"""A writer, as harness/writer.py describes it, with the confluent-kafka client."""

import itertools
import select
import sys

from confluent_kafka import KafkaError, Message, Producer


def report(error: KafkaError | None, message: Message) -> None:
    print(message.key().decode() + (f" failed: {error}" if error else ""), flush=True)


def main(bootstrap: str, topic: str) -> None:
    producer = Producer({"bootstrap.servers": bootstrap})
    for number in itertools.count():
        producer.produce(topic, b"record", str(number), on_delivery=report)
        producer.poll(0)
        if select.select([sys.stdin], [], [], 0.002)[0]:
            break
    producer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
