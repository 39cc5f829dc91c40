"""Creating and inspecting topics, for tests whose subject is something else."""

from collections import Counter

from confluent_kafka import TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, ListOffsetsResultInfo, NewTopic, OffsetSpec

from harness.node import PARTITIONS
from harness.waiting import DEADLINE_S

SMALLEST_SEGMENTS = {"segment.bytes": str(1 << 20)}


def create_topic(
    bootstrap: str, topic: str, partitions: int = PARTITIONS, settings: dict[str, str] | None = None
) -> None:
    _create(bootstrap, NewTopic(topic, partitions, config=settings or {}))


def create_placed_topic(
    bootstrap: str, topic: str, replicas: list[int], settings: dict[str, str] | None = None
) -> None:
    """Creates a topic with one partition on these brokers."""
    _create(bootstrap, NewTopic(topic, 1, replica_assignment=[replicas], config=settings or {}))


def _create(bootstrap: str, topic: NewTopic) -> None:
    client = AdminClient({"bootstrap.servers": bootstrap})
    client.create_topics([topic])[topic.topic].result(DEADLINE_S)


def topic_names(bootstrap: str) -> set[str]:
    return set(AdminClient({"bootstrap.servers": bootstrap}).list_topics(timeout=DEADLINE_S).topics)


def topic_id(bootstrap: str, topic: str) -> str:
    """Returns the topic's id as Kafka's tools print it, in URL-safe Base64."""
    client = AdminClient({"bootstrap.servers": bootstrap})
    description = client.describe_topics(TopicCollection([topic]))[topic].result(DEADLINE_S)
    return str(description.topic_id).replace("+", "-").replace("/", "_")


def partitions_per_leader(bootstrap: str, topic: str) -> dict[int, int]:
    # Asking for all topics cannot auto-create one.
    metadata = AdminClient({"bootstrap.servers": bootstrap}).list_topics(timeout=DEADLINE_S)
    return dict(Counter(partition.leader for partition in metadata.topics[topic].partitions.values()))


def end_offsets(bootstrap: str, topic: str, partitions: int = PARTITIONS) -> list[int]:
    return [end.offset for end in _ends(bootstrap, topic, partitions)]


def leader_epochs(bootstrap: str, topic: str, partitions: int = PARTITIONS) -> list[int]:
    return [end.leader_epoch for end in _ends(bootstrap, topic, partitions)]


def _ends(bootstrap: str, topic: str, partitions: int) -> list[ListOffsetsResultInfo]:
    client = AdminClient({"bootstrap.servers": bootstrap})
    queries = [TopicPartition(topic, partition) for partition in range(partitions)]
    answers = client.list_offsets(dict.fromkeys(queries, OffsetSpec.latest()))
    return [answers[query].result(DEADLINE_S) for query in queries]
