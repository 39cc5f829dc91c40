"""The soak test's extra clients: transactions on a compacted topic, and short-lived topics and groups."""

import random
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from harness.confluent import open_consumer
from harness.load import QUICK_RECONNECTS, Background
from harness.waiting import DEADLINE_S, wait_until

ACCOUNTS = 200
RECORDS_PER_TOPIC = 20


class Accounts(Background):
    """Runs transactions, and aborts a third of them.

    Each writes its number to some accounts, and commits that number as a group's offset.
    """

    def _run(self) -> None:
        self.balances: dict[int, int] = {}
        self._committed = {0}
        settings = {"bootstrap.servers": self._bootstrap, **QUICK_RECONNECTS, **self._workload.producer_settings}
        producer = Producer(settings | {"transactional.id": self._topic, "message.timeout.ms": 60_000})
        producer.init_transactions(DEADLINE_S)
        rng, number = random.Random(0), 0
        with closing(self._reader({"group.protocol": "consumer", "enable.auto.commit": True})) as follower:
            follower.subscribe([self._topic])
            with closing(self._reader({"group.id": "clerk"})) as committer:
                while not self._stopping.wait(0.05):
                    number += 1
                    accounts = rng.sample(range(ACCOUNTS), 4)
                    if self._transact(producer, committer, number, accounts, commits=rng.randrange(3) > 0):
                        self._committed.add(number)
                        self.balances |= dict.fromkeys(accounts, number)
                        self.counts[0] += 1
                    self._read(follower, {})

    def _reader(self, settings: dict[str, object]) -> Consumer:
        basics = {"auto.offset.reset": "earliest", **QUICK_RECONNECTS, **self._workload.consumer_settings}
        return open_consumer(self._bootstrap, basics | settings)

    def _transact(
        self, producer: Producer, committer: Consumer, number: int, accounts: list[int], commits: bool
    ) -> bool:
        producer.begin_transaction()
        try:
            for account in accounts:
                producer.produce(self._topic, b"%500d" % number, b"%d" % account)
            position = [TopicPartition(self._topic, 0, number)]
            producer.send_offsets_to_transaction(position, committer.consumer_group_metadata(), DEADLINE_S)
            producer.flush()
            if commits:
                producer.commit_transaction(DEADLINE_S)
                return True
        except KafkaException as failure:
            if not failure.args[0].txn_requires_abort():
                raise
        producer.abort_transaction(DEADLINE_S)
        return False

    def _read(self, consumer: Consumer, balances: dict[int, int]) -> None:
        for message in consumer.consume(10_000, 0):
            assert message.error() is None, message.error()
            assert int(message.value()) in self._committed, f"offset {message.offset()} was never committed"
            balances[int(message.key())] = int(message.value())

    def audit(self) -> None:
        """Checks that the compacted topic and the group's offset reflect exactly the committed transactions."""
        found: dict[int, int] = {}
        with closing(self._reader({"group.id": "clerk"})) as consumer:
            consumer.assign([TopicPartition(self._topic, index, OFFSET_BEGINNING) for index in range(len(self.counts))])
            wait_until(lambda: self._read(consumer, found) or found == self.balances, "the last balances")
            [position] = consumer.committed([TopicPartition(self._topic, 0)], DEADLINE_S)
            assert position.offset == max(self._committed), position


class Churn(Background):
    """Creates a topic, has a new group read and commit what it writes there, and deletes both."""

    def _run(self) -> None:
        common = {"bootstrap.servers": self._bootstrap, **QUICK_RECONNECTS}
        admin = AdminClient(common | {"socket.timeout.ms": 3000})
        while not self._stopping.wait(2):
            name = f"{self._topic}-{self.counts[0]}"
            self._cycle(admin, Producer(common | {"enable.idempotence": True} | self._workload.producer_settings), name)
            self.counts[0] += 1

    def _cycle(self, admin: AdminClient, producer: Producer, name: str) -> None:
        _retry(lambda: admin.create_topics([NewTopic(name, 2)])[name], KafkaError.TOPIC_ALREADY_EXISTS)
        unread = {b"%d" % number for number in range(RECORDS_PER_TOPIC)}
        for value in unread:
            producer.produce(name, value)
        assert producer.flush(DEADLINE_S) == 0
        settings = {"group.id": name, "auto.offset.reset": "earliest", "enable.auto.commit": True}
        settings |= {"session.timeout.ms": 6000, **QUICK_RECONNECTS, **self._workload.consumer_settings}
        with closing(open_consumer(self._bootstrap, settings)) as consumer:
            consumer.subscribe([name])

            def has_read_all() -> bool:
                unread.difference_update(message.value() for message in consumer.consume(100, 0.1))
                return not unread

            wait_until(has_read_all, f"the records of {name}")
        _retry(lambda: admin.delete_consumer_groups([name])[name], KafkaError.GROUP_ID_NOT_FOUND)
        _retry(lambda: admin.delete_topics([name])[name], KafkaError.UNKNOWN_TOPIC_OR_PART)


def _retry(operation: Callable[[], Future], done_before: int) -> None:
    """Retries an admin operation until it succeeds.

    The error `done_before` counts as success, because an attempt that a fault interrupted may have taken effect.
    """

    def succeeds() -> bool:
        try:
            operation().result()
        except KafkaException as failure:
            return failure.args[0].code() == done_before
        return True

    wait_until(succeeds, "an admin request to succeed", interval_s=0.2)
