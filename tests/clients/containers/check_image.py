"""The image under Podman's default seccomp profile: alone, from compose files, and under Testcontainers."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from containers.podman import (
    CGROUP_PARENT,
    DEPLOY,
    IMAGE,
    READY_LINE,
    RECORDS,
    RUN,
    attempt,
    await_ready,
    brokers,
    consume,
    is_healthy,
    log_of,
    podman,
    produce,
    start,
    stop,
)
from harness.commands import run
from harness.waiting import wait_until

PUBLISH = "--publish=9092:9092"
BOOTSTRAP = "localhost:9092"


@pytest.fixture
def engine_api(scratch: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Serves Docker's API, for Compose and Testcontainers."""
    socket = scratch / "podman.sock"
    monkeypatch.setenv("DOCKER_HOST", f"unix://{socket}")
    monkeypatch.setenv("DOCKER_CONFIG", str(scratch))
    (scratch / "config.json").write_text("{}")
    with subprocess.Popen(["podman", "system", "service", "--time=0", f"unix://{socket}"]) as service:
        wait_until(socket.exists, "Podman's socket")
        yield
        service.terminate()


def compose(file: str | Path, *args: str) -> str:
    command = ["docker-compose", "--file", DEPLOY / "compose" / file]
    services = run(*command, "config", "--services").decode().split()
    override = {"services": {service: {"cgroup_parent": CGROUP_PARENT} for service in services}}
    return run(*command, "--file", "-", *args, stdin=json.dumps(override).encode()).decode()


def fill_and_remove(*args: str) -> None:
    """Produces to a new container, and removes it with its anonymous volumes."""
    container = start(PUBLISH, *args)
    produce(BOOTSTRAP, "orders")
    assert stop(container) == 0
    podman("rm", "--volumes", container)


def uses_io_uring(container: str) -> bool:
    return "io_uring" in podman("exec", container, "ls", "-l", "/proc/1/fd")


def test_it_serves_with_no_option_but_the_port_and_stops_in_order() -> None:
    container = start(PUBLISH, IMAGE)
    assert brokers(BOOTSTRAP) == {1: BOOTSTRAP}
    produce(BOOTSTRAP, "orders")
    status = podman("exec", container, "cat", "/proc/1/status")
    assert "Name:\traudal" in status
    assert "Uid:\t1000\t" in status
    assert "Seccomp:\t2" in status
    assert not uses_io_uring(container)
    assert stop(container) == 0
    podman("start", container)
    await_ready(container)
    assert consume(BOOTSTRAP, "orders") == RECORDS


def test_the_shipped_seccomp_profile_allows_io_uring() -> None:
    container = start(PUBLISH, f"--security-opt=seccomp={DEPLOY / 'seccomp.json'}", IMAGE)
    produce(BOOTSTRAP, "orders")
    assert consume(BOOTSTRAP, "orders") == RECORDS
    assert uses_io_uring(container)


@pytest.mark.parametrize(
    "options",
    [
        ["--volume=data:/var/lib/kafka/data"],
        ["--volume=data:/var/lib/raudal"],
        ["--volume=data:/var/lib/kafka/data", "--user=4321:4321", "--read-only", "--cap-drop=all"],
    ],
    ids=" ".join,
)
def test_the_data_is_in_the_mounted_volume(options: list[str]) -> None:
    fill_and_remove(*options, IMAGE)
    start(PUBLISH, *options, IMAGE)
    assert consume(BOOTSTRAP, "orders") == RECORDS


def test_data_in_an_anonymous_volume_at_var_lib_raudal_is_found() -> None:
    first = start(PUBLISH, IMAGE, "serve", "--data-dir=/var/lib/raudal")
    produce(BOOTSTRAP, "orders")
    assert stop(first) == 0
    start(PUBLISH, f"--volumes-from={first}", IMAGE)
    assert consume(BOOTSTRAP, "orders") == RECORDS


def test_another_users_data_stops_the_start_until_that_user_is_named(scratch: Path) -> None:
    os.chown(scratch, 9092, 9092)
    volume = f"--volume={scratch}:/var/lib/raudal"
    fill_and_remove(volume, "--user=9092", IMAGE)
    refused = attempt("podman", *RUN, volume, IMAGE)
    assert refused.returncode == 1
    assert "--user 9092" in refused.stdout

    flags = ["serve", "--shards", "2", "--advertise", "127.0.0.1"]
    start("--publish=9092-9093:9092-9093", volume, "--user=9092", IMAGE, *flags)
    assert brokers(BOOTSTRAP) == {1: "127.0.0.1:9092", 1001: "127.0.0.1:9093"}
    assert consume(BOOTSTRAP, "orders") == RECORDS


def test_data_in_both_volumes_stops_the_start() -> None:
    volumes = ["--volume=one:/var/lib/raudal", "--volume=other:/var/lib/kafka/data"]
    for volume in volumes:
        fill_and_remove(volume, IMAGE)
    refused = attempt("podman", *RUN, *volumes, IMAGE)
    assert refused.returncode == 1
    assert "choose one with RAUDAL_DATA_DIR" in refused.stdout


def test_kafkas_own_data_stops_the_start(scratch: Path) -> None:
    (scratch / "meta.properties").write_text("version=1\nnode.id=1\ncluster.id=UmF1ZGFsRXhhbXBsZTAwMQ\n")
    run("chown", "-R", "1000:1000", scratch)
    refused = attempt("podman", *RUN, f"--volume={scratch}:/var/lib/kafka/data", IMAGE)
    assert refused.returncode == 1
    assert "raudal log import" in refused.stdout


def test_a_mounted_file_without_a_directory_or_listeners_gets_the_volume_and_the_port(scratch: Path) -> None:
    (scratch / "server.properties").write_text("node.id=7\nadvertised.listeners=PLAINTEXT://127.0.0.1:9092\n")
    shutil.chown(scratch, 1000, 1000)
    options = [f"--volume={scratch}:/mnt/shared/config", "--volume=data:/var/lib/kafka/data", IMAGE]
    fill_and_remove(*options)
    start(PUBLISH, *options)
    assert brokers(BOOTSTRAP) == {7: "127.0.0.1:9092"}
    assert consume(BOOTSTRAP, "orders") == RECORDS


def test_the_advertised_listeners_alone_say_where_to_listen() -> None:
    start("--publish=9500:9500", "--env=KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://localhost:9500", IMAGE)
    assert brokers("localhost:9500") == {1: "localhost:9500"}


def test_the_health_check_and_the_ready_line_follow_the_flags() -> None:
    container = start(IMAGE, "serve", "--http", "0.0.0.0:8500", "--log-format", "json")
    wait_until(lambda: READY_LINE in log_of(container), "the ready line", interval_s=0.2)
    assert all("message" in json.loads(line) for line in log_of(container).splitlines())


def test_the_usual_calls_of_kafkas_tools_work_and_others_fail() -> None:
    container = start(IMAGE)

    def tool(command: str, bootstrap: str = BOOTSTRAP) -> subprocess.CompletedProcess[str]:
        return attempt("podman", "exec", container, *f"/opt/kafka/bin/{command} --bootstrap-server {bootstrap}".split())

    create = "kafka-topics.sh --create --if-not-exists --topic orders --partitions=2 --config retention.ms=12345678"
    assert [tool(create).returncode for _ in range(2)] == [0, 0]
    assert tool("kafka-topics.sh --list").stdout == "orders\n"
    described = podman(*RUN, "--rm", f"--network=container:{container}", IMAGE, "topic", "describe", "orders", "--json")
    assert len(json.loads(described)["partitions"]) == 2
    assert "12345678" in described
    for check in ["kafka-broker-api-versions.sh", "kafka-cluster.sh cluster-id"]:
        assert tool(check).returncode == 0
    assert tool("kafka-broker-api-versions.sh", "localhost:9500").returncode == 1
    assert "--delete is not supported" in tool("kafka-topics.sh --delete --topic orders").stdout
    podman("exec", container, "nc", "-z", "localhost", "9092")


@pytest.mark.usefixtures("engine_api")
def test_the_compose_file_of_one_node() -> None:
    compose("one-node.yml", "up", "--detach")
    await_ready(compose("one-node.yml", "ps", "--quiet").strip())
    produce(BOOTSTRAP, "orders")
    assert consume(BOOTSTRAP, "orders") == RECORDS
    inside = podman(*RUN, "--network=compose_default", IMAGE, "consume", "orders", "--bootstrap=kafka:19092")
    assert len(inside.splitlines()) == len(RECORDS)


@pytest.mark.usefixtures("engine_api")
def test_the_compose_file_of_three_nodes() -> None:
    compose("three-nodes.yml", "up", "--detach", "kafka-1")
    first = compose("three-nodes.yml", "ps", "--quiet").strip()
    wait_until(lambda: "shard listening" in log_of(first), "the first node's ports", interval_s=0.2)
    assert not is_healthy(first)
    assert READY_LINE not in log_of(first)

    compose("three-nodes.yml", "up", "--detach", "kafka-2", "kafka-3")
    for container in compose("three-nodes.yml", "ps", "--quiet").split():
        await_ready(container)
    assert brokers(BOOTSTRAP) == {1: BOOTSTRAP, 2: "localhost:9192", 3: "localhost:9292"}
    produce(BOOTSTRAP, "orders")
    assert stop(first) == 0
    produce("localhost:9192", "orders")
    assert consume("localhost:9292", "orders") == sorted(RECORDS * 2)


@pytest.mark.usefixtures("engine_api")
def test_a_compose_file_whose_controller_is_no_broker() -> None:
    file = Path(__file__).with_name("separate-controller.yml")
    compose(file, "up", "--detach")
    for container in compose(file, "ps", "--quiet").split():
        await_ready(container)
    assert brokers(BOOTSTRAP) == {2: BOOTSTRAP, 3: "localhost:9192"}
    produce(BOOTSTRAP, "orders")
    assert consume("localhost:9192", "orders") == RECORDS


@pytest.mark.usefixtures("engine_api")
def test_testcontainers_starts_it(monkeypatch: pytest.MonkeyPatch) -> None:
    # Both would pull an image of their own.
    monkeypatch.setenv("TESTCONTAINERS_RYUK_DISABLED", "true")
    monkeypatch.setenv("TESTCONTAINERS_CHECKS_DISABLE", "true")
    command = ["java", "-XX:TieredStopAtLevel=1", "-cp", os.environ["TESTCONTAINERS_CLASSPATH"]]
    program = Path(__file__).with_name("testcontainers") / "StartKafkaContainer.java"
    command += [program, IMAGE, CGROUP_PARENT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as java:
        bootstrap = java.stdout.readline().strip()
        assert brokers(bootstrap) == {1: bootstrap}
        produce(bootstrap, "orders")
        assert consume(bootstrap, "orders") == RECORDS
    assert java.returncode == 0
