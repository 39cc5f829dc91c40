"""Sends three Kafka requests directly, because starting one of Kafka's tools for them would take too long."""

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


def _string(text: str) -> bytes:
    return struct.pack(">h", len(text.encode())) + text.encode()


def _call(port: int, api: tuple[int, int], body: bytes) -> bytes:
    """Returns the response after its correlation id."""
    frame = struct.pack(">hhi", *api, 1) + _string("perf") + body
    with socket.create_connection(("127.0.0.1", port), TIMEOUT_S) as stream, stream.makefile("rb") as reader:
        stream.sendall(struct.pack(">i", len(frame)) + frame)
        size_bytes = int.from_bytes(reader.read(4))
        response = reader.read(min(size_bytes, MAX_RESPONSE_BYTES))
    if len(response) < max(size_bytes, 6):
        raise ConnectionError("the broker's response is cut short")
    return response[4:]


def _check(code: bytes, action: str) -> None:
    if code != b"\0\0":
        raise MeasurementError(f"cannot {action}: error code {int.from_bytes(code, signed=True)}")


def answers(port: int) -> bool:
    try:
        return _call(port, API_VERSIONS, b"")[:2] == b"\0\0"
    except OSError:
        return False


def delete_topic(port: int, name: str) -> None:
    body = struct.pack(">i", 1) + _string(name) + struct.pack(">i", TIMEOUT_S * 1000)
    _check(_call(port, DELETE_TOPICS, body)[-2:], f"delete topic {name}")


def set_config(port: int, resource_type: int, resource_name: str, name: str, value: str) -> None:
    resource = struct.pack(">ib", 1, resource_type) + _string(resource_name)
    change = struct.pack(">i", 1) + _string(name) + b"\0" + _string(value)
    _check(_call(port, INCREMENTAL_ALTER_CONFIGS, resource + change + b"\0")[8:10], f"set {name}")
