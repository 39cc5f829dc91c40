"""Drives the Java and franz-go clients, each through a small program that lasts for many tests.

A program reads commands from stdin and ends each answer with the line `done`. On any error it exits.

    create  BOOTSTRAP TOPIC PARTITIONS
    produce BOOTSTRAP TOPIC CODEC COUNT         followed by COUNT lines: RECORD
    consume BOOTSTRAP TOPIC PARTITIONS COUNT    answered by lines: PARTITION OFFSET RECORD
    lookup  BOOTSTRAP TOPIC PARTITIONS TIME     answered by lines: PARTITION OFFSET

A RECORD is `TIME KEY VALUE [HEADER_NAME HEADER_VALUE]...`, with bytes in hex and `-` for null.
"""

import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.builds import build_go, build_java
from harness.node import PARTITIONS
from harness.records import Fetched, Record


class Program:
    def __init__(self, *command: str | Path) -> None:
        self._command = command
        self._process: subprocess.Popen[str] | None = None

    def create(self, bootstrap: str, topic: str) -> None:
        self.ask(f"create {bootstrap} {topic} {PARTITIONS}")

    def produce(self, bootstrap: str, topic: str, codec: str, records: list[Record]) -> None:
        self.ask(f"produce {bootstrap} {topic} {codec} {len(records)}", *map(_format_record, records))

    def consume(self, bootstrap: str, topic: str, count: int) -> list[Fetched]:
        rows = self.ask(f"consume {bootstrap} {topic} {PARTITIONS} {count}")
        return [Fetched(int(partition), int(offset), _parse_record(record)) for partition, offset, *record in rows]

    def offsets_at(self, bootstrap: str, topic: str, timestamp_ms: int) -> dict[int, int]:
        rows = self.ask(f"lookup {bootstrap} {topic} {PARTITIONS} {timestamp_ms}")
        return {int(partition): int(offset) for partition, offset in rows}

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()

    def ask(self, *lines: str) -> list[list[str]]:
        if not self._process:
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        try:
            print(*lines, sep="\n", file=self._process.stdin, flush=True)
            rows = []
            while (line := self._process.stdout.readline()) != "done\n":
                assert line, f"the client failed at: {lines[0]}"
                rows.append(line.rstrip("\n").split(" "))
        except BaseException:
            # Close the program, so that the rest of this answer does not reach the next test.
            self.close()
            raise
        return rows


def java(build_dir: Path) -> Program:
    return Program(*build_java("Client", build_dir))


def franz(build_dir: Path) -> Program:
    return Program(*build_go("franz", build_dir))


def _format_record(record: Record) -> str:
    value = "-" if record.value is None else record.value.hex()
    headers = (f"{name} {data.hex()}" for name, data in record.headers)
    return " ".join([str(record.timestamp_ms), record.key.hex(), value, *headers])


def _parse_record(words: Sequence[str]) -> Record:
    timestamp_ms, key, value, *headers = words
    return Record(
        key=b"" if key == "-" else bytes.fromhex(key),
        value=None if value == "-" else bytes.fromhex(value),
        headers=tuple(zip(headers[::2], map(bytes.fromhex, headers[1::2]), strict=True)),
        timestamp_ms=int(timestamp_ms),
    )
