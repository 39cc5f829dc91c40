"""The kcat command, which brings an older librdkafka than confluent-kafka does."""

import io
import re
from itertools import groupby

from harness.commands import run
from harness.node import PARTITIONS
from harness.records import Fetched, Record

KEY_END = "<key-end>"
RECORD_END = "<record-end>"


class Kcat:
    def create(self, bootstrap: str, topic: str) -> None:
        """kcat has no admin commands: its first produce auto-creates the topic."""

    def produce(self, bootstrap: str, topic: str, codec: str, records: list[Record]) -> None:
        command = ["kcat", "-P", "-b", bootstrap, "-t", topic, "-z", codec, "-Z", "-K", KEY_END, "-D", RECORD_END]
        # One run gives the same headers to all of its records.
        for headers, group in groupby(records, lambda record: record.headers):
            run(
                *command,
                *(f"-H{name}={value.decode()}" for name, value in headers),
                stdin=b"".join(
                    record.key + KEY_END.encode() + (record.value or b"") + RECORD_END.encode() for record in group
                ),
            )

    def consume(self, bootstrap: str, topic: str, count: int) -> list[Fetched]:
        layout = r"%p %o %T %K %S\n%h\n%k%s"
        output = io.BytesIO(
            run("kcat", "-C", "-q", "-b", bootstrap, "-t", topic, "-o", "beginning", "-e", "-f", layout)
        )
        fetched = []
        while line := output.readline():
            partition, offset, timestamp_ms, key_bytes, value_bytes = map(int, line.split())
            headers = re.findall(rb"([^,=]+)=([^,\n]*)", output.readline())
            key = output.read(key_bytes)
            value = output.read(value_bytes) if value_bytes >= 0 else None
            record = Record(key, value, tuple((name.decode(), data) for name, data in headers), timestamp_ms)
            fetched.append(Fetched(partition, offset, record))
        assert len(fetched) == count
        return fetched

    def offsets_at(self, bootstrap: str, topic: str, timestamp_ms: int) -> dict[int, int]:
        queries = (f"-t{topic}:{partition}:{timestamp_ms}" for partition in range(PARTITIONS))
        answers = re.findall(rb"\[(\d+)\] offset (-?\d+)", run("kcat", "-Q", "-b", bootstrap, *queries))
        return {int(partition): int(offset) for partition, offset in answers}
