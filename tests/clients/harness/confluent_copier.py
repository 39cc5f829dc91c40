"""A copier, as test_copiers.py describes it, with the confluent-kafka client."""

import random
from argparse import ArgumentParser, Namespace

from confluent_kafka import OFFSET_STORED, Consumer, KafkaException, Message, Producer, TopicPartition


def transact(producer: Producer, consumer: Consumer, messages: list[Message], topic: str) -> bool:
    """Returns whether the transaction was committed."""
    producer.begin_transaction()
    try:
        for message in messages:
            assert message.error() is None, message.error()
            producer.produce(topic, message.value(), message.key())
        producer.flush()
        producer.send_offsets_to_transaction(
            consumer.position(consumer.assignment()), consumer.consumer_group_metadata()
        )
        if random.randrange(3):
            producer.commit_transaction()
            return True
    except KafkaException as failure:
        if not failure.args[0].txn_requires_abort():
            raise
    producer.abort_transaction()
    return False


def main(args: Namespace) -> None:
    common = {"bootstrap.servers": args.broker_list, "reconnect.backoff.max.ms": 100, "log_level": 2}
    producer = Producer(
        {**common, "transactional.id": args.transactional_id, "transaction.timeout.ms": args.transaction_timeout}
    )
    producer.init_transactions()
    consumer = Consumer(
        {
            **common,
            "group.id": args.consumer_group,
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "fetch.wait.max.ms": 10,
        }
    )
    # Assigning goes back to the committed offset, as the broker has it.
    source = [TopicPartition(args.input_topic, 0, OFFSET_STORED)]
    consumer.assign(source)
    while True:
        messages = consumer.consume(int(args.transaction_size), 0.1)
        if messages and not transact(producer, consumer, messages, args.output_topic):
            consumer.assign(source)


if __name__ == "__main__":
    parser = ArgumentParser()
    for flag in (
        *("--broker-list", "--input-topic", "--output-topic", "--consumer-group"),
        *("--transactional-id", "--transaction-size", "--transaction-timeout"),
    ):
        parser.add_argument(flag, required=True)
    main(parser.parse_args())
