"""Each client finds the first record at or after a time, also inside a compressed batch."""

import pytest

from harness import admin
from harness.client import Client, round_trip
from harness.kcat import Kcat
from harness.node import Node
from harness.records import CODECS, by_partition, first_offsets_at, sample_records
from harness.segments import batches_in, log_files


@pytest.mark.parametrize("codec", CODECS)
def test_lookup_finds_the_first_record_that_is_not_older(
    client: Client, confluent: Client, node: Node, topic: str, codec: str
) -> None:
    # kcat cannot choose timestamps.
    writer = confluent if isinstance(client, Kcat) else client
    sent = sample_records(2000)
    admin.create_topic(node.bootstrap, topic)
    fetched = round_trip(writer, node.bootstrap, topic, codec, sent)
    times_ms = {record.key: record.timestamp_ms for record in sent}
    assert {item.record.key: item.record.timestamp_ms for item in fetched} == times_ms

    node.wait_for_segments()
    inner_offsets = {
        offset
        for batch in batches_in(*log_files(node.data_dir, topic, 0))
        if batch.codec == codec
        for offset in range(batch.base_offset + 1, batch.last_offset)
    }
    first_partition = by_partition(fetched)[0]
    inner_times_ms = [
        item.record.timestamp_ms
        for item in first_partition
        if first_offsets_at(first_partition, item.record.timestamp_ms)[0] in inner_offsets
    ]
    assert inner_times_ms, "no lookup would end inside a batch"
    inner_ms = inner_times_ms[len(inner_times_ms) // 2]
    oldest_ms, newest_ms = min(times_ms.values()), max(times_ms.values())

    for target_ms in (oldest_ms - 1, inner_ms - 1, inner_ms, inner_ms + 1, newest_ms, newest_ms + 1):
        assert client.offsets_at(node.bootstrap, topic, target_ms) == first_offsets_at(fetched, target_ms)
