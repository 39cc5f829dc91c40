"""Real clients get in by TLS and SASL, and Kafka's tools manage the users, ACLs and quotas that bind them.

The tests share one node and one JVM, so each has users, topics and groups of its own.
"""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from harness.builds import build_go, build_java
from harness.group import QUICK_REBALANCES
from harness.guests import LOGIN_REFUSALS, Confluent, Franz, Guest, Java, Visit
from harness.programs import Program
from harness.secure import CERTIFIED_USER, PASSWORD, SecureNode

ACL_COMMAND = "org.apache.kafka.tools.AclCommand"
CONFIG_COMMAND = "org.apache.kafka.tools.ConfigCommand"
MECHANISMS = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
VALUES = ["uno", "dos"]


@pytest.fixture(scope="module")
def node(binary: Path) -> Iterator[SecureNode]:
    with TemporaryDirectory(prefix="raudal-test-") as directory, closing(SecureNode(binary, Path(directory))) as node:
        node.start_securely(*QUICK_REBALANCES)
        yield node


@pytest.fixture(scope="module")
def java(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Java]:
    with closing(Program(*build_java("Guest", tmp_path_factory.mktemp("java")))) as program:
        yield Java(program)


@pytest.fixture(scope="module")
def franz(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Franz]:
    with closing(Program(*build_go("franz/guest", tmp_path_factory.mktemp("franz")))) as program:
        yield Franz(program)


@pytest.fixture(params=["java", "confluent", "franz"])
def guest(request: pytest.FixtureRequest) -> Guest:
    return Confluent() if request.param == "confluent" else request.getfixturevalue(request.param)


@pytest.fixture
def name(node: SecureNode, topic: str) -> str:
    """Returns the name of a topic and of a user that both exist and have no ACLs."""
    node.command(f"topic create {topic} --partitions 1")
    node.command(f"user create {topic}", PASSWORD)
    return topic


def committed(node: SecureNode, group: str) -> int:
    (partition,) = json.loads(node.command(f"group describe {group} --json"))["partitions"]
    return partition["committed_offset"]


@pytest.mark.parametrize("way", ["SSL", "mutual TLS", *MECHANISMS])
def test_a_client_writes_and_reads_as_the_user_that_it_proves_to_be(
    node: SecureNode, guest: Guest, way: str, name: str
) -> None:
    # SCRAM escapes both of these signs.
    user = {"SSL": "ANONYMOUS", "mutual TLS": CERTIFIED_USER}.get(way, f"{name},x=y")
    access = {"SSL": node.anonymous(), "mutual TLS": node.certified()}.get(way, node.login(user, way))
    if way in MECHANISMS:
        node.command(f"user create {user}", PASSWORD)
    node.command(f"acl add --principal {user} --producer --consumer --topic {name} --group {name}")

    assert guest.send(access, name, VALUES) == Visit()
    assert guest.receive(access.plus(group_id=name), name, 2) == Visit(VALUES)
    assert committed(node, name) == 2


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_a_wrong_password_is_an_authentication_error(node: SecureNode, guest: Guest, mechanism: str, name: str) -> None:
    assert guest.send(node.login(name, mechanism, "wrong"), name, VALUES).refusal == LOGIN_REFUSALS[type(guest)]


def test_mutual_tls_refuses_a_client_without_a_certificate(node: SecureNode, java: Java, name: str) -> None:
    assert java.send(node.anonymous("MUTUAL"), name, VALUES).refusal == "SslAuthenticationException"


def test_a_transaction_and_a_group_need_exactly_the_acls_that_kafka_asks_for(
    node: SecureNode, java: Java, guest: Guest, name: str
) -> None:
    def allow(operation: str, resource: str) -> None:
        java.tool(ACL_COMMAND, node.admin, f"--add --allow-principal User:{name} --operation {operation} {resource}")

    writer, reader = node.login(name).plus(transactional_id=name), node.login(name).plus(group_id=name)
    allow("Describe", f"--topic {name}")
    assert guest.send(writer, name, ["early"]).refusal == "TRANSACTIONAL_ID_AUTHORIZATION_FAILED"
    allow("Write", f"--transactional-id {name}")
    assert guest.send(writer, name, ["early"]).refusal == "TOPIC_AUTHORIZATION_FAILED"
    allow("Write", f"--topic {name}")
    assert guest.send(writer, name, VALUES) == Visit()

    assert guest.receive(reader, name, 2) == Visit(refusal="GROUP_AUTHORIZATION_FAILED")
    allow("Read", f"--group {name}")
    assert guest.receive(reader, name, 2) == Visit(refusal="TOPIC_AUTHORIZATION_FAILED")
    allow("Read", f"--topic {name}")
    assert guest.receive(reader.plus(group_protocol="consumer", transactional_id=name), name, 2) == Visit(VALUES)
    assert committed(node, name) >= 2


def test_acl_command_adds_lists_and_removes_acls_that_take_effect(node: SecureNode, java: Java, name: str) -> None:
    acl_command, send = partial(java.tool, ACL_COMMAND, node.admin), partial(java.send, node.login(name), name, VALUES)
    grant = f"--allow-principal User:{name} --producer --topic {name[:-3]} --resource-pattern-type prefixed"
    denial = f"--deny-principal User:{name} --operation Write --topic {name} --deny-host"

    def listed() -> list[tuple[str, str, str]]:
        output = acl_command(f"--list --topic {name} --resource-pattern-type match")
        return sorted(re.findall(rf"principal=User:{name}, host=(\S+), operation=(\w+), permissionType=(\w+)", output))

    acl_command(f"--add {grant}")
    acl_command(f"--add {denial} 10.0.0.0/8")
    allowed = [("*", operation, "ALLOW") for operation in ["CREATE", "DESCRIBE", "WRITE"]]
    assert listed() == [*allowed, ("10.0.0.0/8", "WRITE", "DENY")]
    assert send() == Visit()

    acl_command(f"--add {denial} 127.0.0.0/8")
    assert send().refusal == "TOPIC_AUTHORIZATION_FAILED"
    acl_command(f"--remove --force --topic {name}")
    assert send() == Visit()

    acl_command(f"--remove --force {grant}")
    assert listed() == []
    assert send().refusal in ("TOPIC_AUTHORIZATION_FAILED", "CLUSTER_AUTHORIZATION_FAILED")


def test_config_command_sets_describes_and_deletes_a_password(node: SecureNode, java: Java, name: str) -> None:
    user = f"{name}-2"
    node.command(f"acl add --principal {user} --producer --topic {name}")

    def config_command(arguments: str) -> str:
        return java.tool(CONFIG_COMMAND, node.admin, f"--entity-type users --entity-name {user} {arguments}")

    def refusals() -> list[str | None]:
        return [java.send(node.login(user, mechanism, "s3cret"), name, VALUES).refusal for mechanism in MECHANISMS]

    config_command(
        "--alter --add-config SCRAM-SHA-256=[iterations=8192,password=s3cret],SCRAM-SHA-512=[password=s3cret]"
    )
    assert "SCRAM-SHA-256=iterations=8192, SCRAM-SHA-512=iterations=4096" in config_command("--describe")
    assert refusals() == [None, None, None]

    config_command("--alter --delete-config SCRAM-SHA-256")
    assert refusals() == [None, LOGIN_REFUSALS[Java], None]
    config_command("--alter --delete-config SCRAM-SHA-512")
    assert "SCRAM-SHA" not in config_command("--describe")
    assert java.send(node.login(user, "PLAIN", "s3cret"), name, VALUES).refusal == LOGIN_REFUSALS[Java]


@pytest.mark.parametrize("guest", ["java", "confluent"], indirect=True)
def test_config_command_sets_quotas_that_throttle_a_client(
    node: SecureNode, java: Java, guest: Guest, name: str
) -> None:
    config_command = partial(java.tool, CONFIG_COMMAND, node.admin)
    node.command(f"acl add --principal {name} --producer --consumer --topic {name} --group {name}")
    user, client = f"--entity-type users --entity-name {name}", "--entity-type clients --entity-name greedy"
    modest, greedy = node.login(name), node.login(name).plus(client_id="greedy")
    # One record exceeds a second's quota, however slowly the test runs.
    values = [secrets.token_hex(25_000)]

    config_command(f"{user} --alter --add-config consumer_byte_rate=40000")
    config_command(f"{user} {client} --alter --add-config producer_byte_rate=40000")
    assert "consumer_byte_rate=40000.0" in config_command(f"{user} --describe")
    assert "producer_byte_rate=40000.0" in config_command(f"{user} {client} --describe")
    assert guest.send(modest, name, values) == Visit()
    assert guest.send(greedy, name, values).throttled_ms > 0
    throttled = guest.receive(modest.plus(group_id=name), name, 2)
    assert (throttled.values, throttled.throttled_ms > 0) == (values * 2, True)

    config_command(f"{user} {client} --alter --delete-config producer_byte_rate")
    assert "producer_byte_rate" not in config_command(f"{user} {client} --describe")
    assert guest.send(greedy, name, values) == Visit()


def test_config_command_sets_request_time_mutation_and_connection_quotas(
    node: SecureNode, java: Java, name: str
) -> None:
    config_command = partial(java.tool, CONFIG_COMMAND, node.admin)
    user, address = f"--entity-type users --entity-name {name}", "--entity-type ips --entity-name 192.0.2.1"

    config_command(f"{address} --alter --add-config connection_creation_rate=20")
    assert "connection_creation_rate=20.0" in config_command(f"{address} --describe")
    config_command(f"{address} --alter --delete-config connection_creation_rate")
    assert "connection_creation_rate" not in config_command("--entity-type ips --describe")
    config_command(f"{user} --alter --add-config request_percentage=12.5,controller_mutation_rate=0.5")
    described = config_command(f"{user} --describe")
    assert "request_percentage=12.5" in described
    assert "controller_mutation_rate=0.5" in described
