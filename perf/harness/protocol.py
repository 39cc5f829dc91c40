"""Sends a few Kafka requests directly, because starting one of Kafka's tools for them would take too long."""

import contextlib
import socket
import struct

from .options import MeasurementError

API_VERSIONS = (18, 0)
DELETE_TOPICS = (20, 1)
INCREMENTAL_ALTER_CONFIGS = (44, 0)
TOPIC_RESOURCE = 2
BROKER_RESOURCE = 4
TIMEOUT_S = 60
MAX_RESPONSE_BYTES = 1 << 20


def string(text: str) -> bytes:
    return struct.pack(">h", len(text.encode())) + text.encode()


def array(elements: list[bytes]) -> bytes:
    return struct.pack(">i", len(elements)) + b"".join(elements)


class Connection(contextlib.ExitStack):
    """A connection to a broker on the loopback address."""

    def __init__(self, port: int) -> None:
        super().__init__()
        self._stream = self.enter_context(socket.create_connection(("127.0.0.1", port), TIMEOUT_S))
        self._reader = self.enter_context(self._stream.makefile("rb"))

    def send(self, api: tuple[int, int], body: bytes) -> None:
        frame = struct.pack(">hhi", *api, 1) + string("perf") + body
        self._stream.sendall(struct.pack(">i", len(frame)) + frame)

    def receive(self) -> bytes:
        """Returns the next response after its correlation id."""
        size_bytes = int.from_bytes(self._reader.read(4))
        response = self._reader.read(min(size_bytes, MAX_RESPONSE_BYTES))
        if len(response) < max(size_bytes, 6):
            raise ConnectionError("the broker's response is cut short")
        return response[4:]

    def call(self, api: tuple[int, int], body: bytes) -> bytes:
        self.send(api, body)
        return self.receive()


def _call(port: int, api: tuple[int, int], body: bytes) -> bytes:
    with Connection(port) as connection:
        return connection.call(api, body)


def check(code: bytes, action: str) -> None:
    if code != b"\0\0":
        raise MeasurementError(f"cannot {action}: error code {int.from_bytes(code, signed=True)}")


def answers(port: int) -> bool:
    try:
        return _call(port, API_VERSIONS, b"")[:2] == b"\0\0"
    except OSError:
        return False


def delete_topic(port: int, name: str) -> None:
    body = struct.pack(">i", 1) + string(name) + struct.pack(">i", TIMEOUT_S * 1000)
    check(_call(port, DELETE_TOPICS, body)[-2:], f"delete topic {name}")


def set_config(port: int, resource_type: int, resource_name: str, name: str, value: str) -> None:
    resource = struct.pack(">ib", 1, resource_type) + string(resource_name)
    change = struct.pack(">i", 1) + string(name) + b"\0" + string(value)
    check(_call(port, INCREMENTAL_ALTER_CONFIGS, resource + change + b"\0")[8:10], f"set {name}")
