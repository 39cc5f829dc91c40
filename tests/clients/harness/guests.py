"""Clients that must get past TLS, SASL and ACLs, and that say how they were refused.

The Java and franz-go ones are programs as in programs.py, with these commands. SETTINGS is a properties file.

    send    SETTINGS TOPIC VALUE...   in one transaction, if the settings have a transactional id
    receive SETTINGS TOPIC COUNT      in the settings' group, which commits; answered by lines: value VALUE
    tool    CLASS ARGUMENT...         Java only: runs one of Kafka's tools, and answers with its output

A refusal is answered by the line `refused ERROR_NAME`. Java adds `throttled MILLISECONDS` to an answer.
"""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Protocol

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, ThrottleEvent

from harness.programs import Program
from harness.secure import Access, Settings, properties
from harness.waiting import DEADLINE_S


@dataclass
class Visit:
    values: list[str] = field(default_factory=list)
    refusal: str | None = None
    throttled_ms: int = 0


class Guest(Protocol):
    def send(self, access: Access, topic: str, values: list[str]) -> Visit: ...

    def receive(self, access: Access, topic: str, count: int) -> Visit:
        """Consumes `count` records.

        With a transactional id, Java and confluent-kafka commit the offsets in a transaction.
        """


class Franz:
    def __init__(self, program: Program) -> None:
        self._program = program

    def send(self, access: Access, topic: str, values: list[str]) -> Visit:
        return self._visit("send", access, topic, *values)

    def receive(self, access: Access, topic: str, count: int) -> Visit:
        return self._visit("receive", access, topic, str(count))

    def _settings(self, access: Access) -> Settings:
        return access.for_librdkafka()

    @contextmanager
    def _file(self, access: Access) -> Iterator[str]:
        with NamedTemporaryFile("w", encoding="utf-8") as file:
            print(properties(self._settings(access)), file=file, flush=True)
            yield file.name

    def _visit(self, command: str, access: Access, *words: str) -> Visit:
        with self._file(access) as settings:
            rows = self._program.ask(" ".join([command, settings, *words]))
        last = dict(rows)
        values = [value for kind, value in rows if kind == "value"]
        return Visit(values, last.get("refused"), int(last.get("throttled", 0)))


class Java(Franz):
    def tool(self, name: str, access: Access, arguments: str) -> str:
        """Runs one of Kafka's tools and returns its output. Fails if the tool fails."""
        with self._file(access) as settings:
            connection = f"--bootstrap-server {access.bootstrap} --command-config {settings}"
            return "\n".join(map(" ".join, self._program.ask(f"tool {name} {connection} {arguments}")))

    def _settings(self, access: Access) -> Settings:
        return access.for_java()


class Confluent:
    def send(self, access: Access, topic: str, values: list[str]) -> Visit:
        with _visiting(access) as (visit, settings), _producing(settings) as producer:
            errors: list[KafkaError | None] = []
            for value in values:
                producer.produce(topic, value, partition=0, on_delivery=lambda error, _: errors.append(error))
            for _ in _until_deadline():
                if producer.flush(0.05) == 0:
                    break
            # A failed transaction only purges its records, and names the cause when it is committed.
            if "transactional.id" not in settings and (error := next(filter(None, errors), None)):
                raise KafkaException(error)
            # A throttle is reported by an event of its own.
            producer.poll(0)
        return visit

    def receive(self, access: Access, topic: str, count: int) -> Visit:
        with _visiting(access) as (visit, settings), closing(Consumer(_for_consumer(settings))) as consumer:
            consumer.subscribe([topic])
            for _ in _until_deadline():
                if (message := consumer.poll(0.05)) is None:
                    continue
                if message.error():
                    raise KafkaException(message.error())
                visit.values.append(message.value().decode())
                if len(visit.values) == count:
                    break
            if "transactional.id" in settings:
                with _producing(settings) as producer:
                    offsets = consumer.position(consumer.assignment())
                    producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata(), DEADLINE_S)
            else:
                consumer.commit(asynchronous=False)
        return visit


LOGIN_REFUSALS = {
    Java: "SaslAuthenticationException",
    Confluent: "_AUTHENTICATION",
    Franz: "SASL_AUTHENTICATION_FAILED",
}
"""The name by which each client reports a failed login."""


def _until_deadline() -> Iterator[None]:
    deadline = time.monotonic() + DEADLINE_S
    while time.monotonic() < deadline:
        yield
    raise TimeoutError(f"the client neither finished nor was refused in {DEADLINE_S} s")


@contextmanager
def _visiting(access: Access) -> Iterator[tuple[Visit, dict[str, object]]]:
    visit = Visit()

    def on_error(error: KafkaError) -> None:
        # The library would retry a failed login for ever.
        if error.code() == KafkaError._AUTHENTICATION and not visit.refusal:
            visit.refusal = error.name()
            raise KafkaException(error)

    def on_throttle(event: ThrottleEvent) -> None:
        visit.throttled_ms = max(visit.throttled_ms, round(event.throttle_time * 1000))

    try:
        yield visit, {**_with_token_callback(access.for_librdkafka()), "error_cb": on_error, "throttle_cb": on_throttle}
    except KafkaException as refusal:
        visit.refusal = refusal.args[0].name()


def _with_token_callback(settings: Settings) -> dict[str, object]:
    """Replaces the `file:` URL of a token, which librdkafka does not take, with a callback."""
    url = settings.get("sasl.oauthbearer.token.endpoint.url", "")
    if not url.startswith("file:"):
        return dict(settings)
    token = Path(url.removeprefix("file:")).read_text()
    others = {name: value for name, value in settings.items() if not name.startswith("sasl.oauthbearer.")}
    return others | {"oauth_cb": lambda _: (token, time.time() + DEADLINE_S)}


@contextmanager
def _producing(settings: dict[str, object]) -> Iterator[Producer]:
    producer = Producer({name: value for name, value in settings.items() if not name.startswith("group.")})
    try:
        if "transactional.id" in settings:
            producer.init_transactions(DEADLINE_S)
            producer.begin_transaction()
        yield producer
        if "transactional.id" in settings:
            producer.commit_transaction(DEADLINE_S)
    finally:
        producer.purge(blocking=False)
        # Closing aborts an open transaction, which a broker refuses if that never got a partition.
        with suppress(KafkaException):
            producer.close()


def _for_consumer(settings: dict[str, object]) -> dict[str, object]:
    own = {"auto.offset.reset": "earliest", "enable.auto.commit": False, "fetch.wait.max.ms": 10}
    return {name: value for name, value in settings.items() if name != "transactional.id"} | own
