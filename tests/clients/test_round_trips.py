"""Each client creates a topic, produces with each codec and reads the same bytes back."""

import pytest

from harness import admin
from harness.client import Client, round_trip
from harness.node import PARTITIONS, Node, broker_ids
from harness.records import CODECS, sample_records
from harness.segments import batches_in, log_files

EVEN_LEADERS = dict.fromkeys(broker_ids(2), PARTITIONS // 2)
# Clients leave a batch uncompressed when the codec would not shrink it, as with one record that has no value.
TINY_BATCH_BYTES = 200


@pytest.mark.parametrize("codec", CODECS)
def test_records_come_back_unchanged_and_are_stored_in_their_codec(
    client: Client, node: Node, topic: str, codec: str
) -> None:
    client.create(node.bootstrap, topic)
    round_trip(client, node.bootstrap, topic, codec, sample_records(2000))

    node.wait_for_segments()
    for partition in range(PARTITIONS):
        batches = batches_in(*log_files(node.data_dir, topic, partition))
        assert {batch.codec for batch in batches if batch.size_bytes > TINY_BATCH_BYTES} == {codec}
    assert admin.partitions_per_leader(node.bootstrap, topic) == EVEN_LEADERS


# By default franz-go does not ask for auto-creation.
@pytest.mark.parametrize("client", ["kcat", "confluent", "java"], indirect=True)
def test_producing_to_an_unknown_topic_creates_it(client: Client, node: Node, topic: str) -> None:
    round_trip(client, node.bootstrap, topic, "none", sample_records(100))

    assert admin.partitions_per_leader(node.bootstrap, topic) == EVEN_LEADERS
