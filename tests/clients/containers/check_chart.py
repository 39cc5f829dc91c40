"""The Helm chart against a real API server, in namespaces that enforce the restricted pod policy."""

import json
import secrets
import subprocess
from collections.abc import Iterator
from pathlib import Path
from urllib.request import urlopen

import pytest

from containers.kubernetes import ControlPlane, Object, get, host_name, kubectl, run_pod
from containers.podman import DEPLOY, IMAGE, RECORDS, attempt, brokers, consume, log_of, podman, produce, stop
from harness.commands import run
from harness.waiting import wait_until

CHART = DEPLOY / "helm" / "raudal"
DOMAIN = "kafka.test"
SECURE = {"tls": {"secretName": "certificate"}, "logins": {"secretName": "login"}}
PASSWORD = "first-secret"


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    directory = tmp_path_factory.mktemp("kubernetes")
    with pytest.MonkeyPatch.context() as patch, ControlPlane() as plane:
        patch.setenv("HOME", str(directory))
        patch.setenv("KUBECONFIG", str(directory / "kubeconfig"))
        plane.start(directory, directory / "kubeconfig")
        yield


@pytest.fixture
def namespace(control_plane: None) -> str:
    name = f"test-{secrets.token_hex(4)}"
    kubectl("create", "namespace", name)
    kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    return name


def install(namespace: str, values: Object) -> subprocess.CompletedProcess[str]:
    """Installs or upgrades the release `raudal`."""
    command = ["helm", "upgrade", "--install", "raudal", CHART, "--namespace", namespace, "--values=-"]
    text = json.dumps({"image": IMAGE, **values})
    return subprocess.run(command, input=text, stderr=subprocess.PIPE, text=True, check=False)


def install_pods(namespace: str, values: Object) -> list[Object]:
    """Returns the pods that the StatefulSet's controller has made, and that the API server has admitted."""
    result = install(namespace, values)
    assert result.returncode == 0, result.stderr
    count = values.get("replicas", 3)
    wait_until(lambda: len(get(namespace, "pods")["items"]) == count, "the pods", interval_s=0.5)
    return get(namespace, "pods")["items"]


def passes(pod: Object, probe: str) -> bool:
    request = pod["spec"]["containers"][0][probe]["httpGet"]
    try:
        with urlopen(f"http://{host_name(pod)}:{request['port']}{request['path']}", timeout=5):
            return True
    except OSError:
        return False


def run_pods(pods: list[Object], directory: Path) -> None:
    """Starts the pods, and waits for their probes. A hosts file takes the place of DNS and of the load balancers."""
    addresses = {host_name(pod): f"10.88.1.{number}" for number, pod in enumerate(pods, 1)}
    by_pod = {pod["metadata"]["name"]: addresses[host_name(pod)] for pod in pods}
    for service in get(pods[0]["metadata"]["namespace"], "services")["items"]:
        if names := service["metadata"]["annotations"].get("external-dns.alpha.kubernetes.io/hostname"):
            pod_name = service["spec"]["selector"]["statefulset.kubernetes.io/pod-name"]
            addresses |= dict.fromkeys(names.split(","), by_pod[pod_name])
    hosts = directory / "hosts"
    hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in addresses.items()))
    # The mount is private to this run. Podman copies the file into each container.
    run("mount", "--bind", hosts, "/etc/hosts")
    for pod in pods:
        run_pod(pod, directory, f"--ip={addresses[host_name(pod)]}")
    for pod in pods:
        wait_until(lambda pod=pod: passes(pod, "readinessProbe"), "a pod to be ready", interval_s=0.2)
        assert passes(pod, "livenessProbe")


@pytest.fixture(autouse=True)
def restored_hosts() -> Iterator[None]:
    yield
    attempt("umount", "/etc/hosts")


def create_secrets(namespace: str, directory: Path) -> Path:
    """Creates the secrets of `SECURE`, and returns the certificate's file."""
    certificate, key = directory / "tls.crt", directory / "tls.key"
    names = f"subjectAltName=DNS:*.raudal-nodes.{namespace}.svc,DNS:*.{DOMAIN}"
    new = ["openssl", "req", "-x509", "-subj", "/CN=raudal", "-nodes", "-newkey", "rsa:2048", "-addext", names]
    run(*new, "-out", certificate, "-keyout", key)
    create = ["create", "secret", "--namespace", namespace]
    kubectl(*create, "tls", "certificate", "--cert", certificate, "--key", key)
    kubectl(*create, "generic", "login", f"--from-literal=password={PASSWORD}")
    return certificate


def test_the_namespace_refuses_an_unrestricted_pod(namespace: str) -> None:
    wait_until(lambda: get(namespace, "serviceaccounts")["items"], "the service account", interval_s=0.5)
    refused = attempt("kubectl", "run", "plain", "--namespace", namespace, "--image", IMAGE)
    assert 'violates PodSecurity "restricted' in refused.stdout


def test_the_default_pods_form_a_cluster_that_survives_a_stop(namespace: str, scratch: Path) -> None:
    pods = install_pods(namespace, {"settings": {"num.partitions": 3, "log.retention.bytes": 10_000_000_000}})
    assert {service["spec"]["type"] for service in get(namespace, "services")["items"]} == {"ClusterIP"}
    assert get(namespace, "poddisruptionbudget", "raudal")["spec"]["maxUnavailable"] == 1
    run_pods(pods, scratch)
    addresses = [f"{host_name(pod)}:9092" for pod in pods]
    assert brokers(addresses[0]) == dict(enumerate(addresses))
    assert "cluster port" not in "".join(line for line in log_of("raudal-0").splitlines() if "WARN" in line)
    produce(addresses[0], "orders")
    described = podman("exec", "raudal-0", "raudal", "topic", "describe", "orders", "--json")
    assert len(json.loads(described)["partitions"]) == 3
    assert stop("raudal-0") == 0
    produce(addresses[1], "orders")
    assert consume(addresses[2], "orders") == sorted(RECORDS * 2)


def test_clients_outside_log_in_over_tls_and_reach_every_shard(namespace: str, scratch: Path) -> None:
    certificate = create_secrets(namespace, scratch)
    user = 'o"ps: $(POD_NAME) {{ x }}'
    values = {**SECURE, "shards": 2, "settings": {"num.partitions": 6}, "external": {"domain": DOMAIN}}
    pods = install_pods(namespace, values | {"logins": {"secretName": "login", "superuser": user}})
    run_pods(pods, scratch)
    tls = [f"-Xssl.ca.location={certificate}", "-Xssl.endpoint.identification.algorithm=https"]
    login = [*tls, "-Xsecurity.protocol=SASL_SSL", "-Xsasl.mechanism=SCRAM-SHA-512", f"-Xsasl.username={user}"]
    flags = [*login, f"-Xsasl.password={PASSWORD}"]
    outside = f"b0.{DOMAIN}:9094"
    assert brokers(outside, flags) == {broker: f"b{broker}.{DOMAIN}:9094" for broker in (0, 1, 2, 1000, 1001, 1002)}
    produce(outside, "orders", flags)
    assert consume(f"{host_name(pods[0])}:9092", "orders", flags) == RECORDS
    refused = attempt("kcat", "-L", "-m2", "-b", outside, *login, "-Xsasl.password=wrong")
    assert "SASL authentication error" in refused.stdout


def test_without_tls_each_shard_has_an_external_port_and_a_fourth_node_joins(namespace: str, scratch: Path) -> None:
    external = {"domain": DOMAIN, "allowInsecure": True}
    run_pods(install_pods(namespace, {"replicas": 4, "shards": 2, "external": external}), scratch)
    ports = [port["port"] for port in get(namespace, "service", "raudal-external-3")["spec"]["ports"]]
    expected = {
        node + 1000 * shard: f"b{node}.{DOMAIN}:{port}" for node in range(4) for shard, port in enumerate(ports)
    }
    assert len(expected) == 8
    wait_until(lambda: brokers(f"b0.{DOMAIN}:9094") == expected, "all brokers", interval_s=0.5)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"external": {"domain": DOMAIN}}, "needs tls.secretName and logins.secretName"),
        ({"external": {"domain": DOMAIN}, "tls": SECURE["tls"]}, "needs tls.secretName and logins.secretName"),
        ({"external": {"domain": DOMAIN}, "logins": SECURE["logins"]}, "needs tls.secretName and logins.secretName"),
        ({**SECURE, "external": {"domain": "a,b"}}, "domain"),
        ({"tsl": {"secretName": "certificate"}}, "tsl"),
        ({"image": ""}, "set `image`"),
    ],
)
def test_unsafe_or_mistaken_values_are_refused(namespace: str, values: Object, cause: str) -> None:
    result = install(namespace, values)
    assert result.returncode == 1
    assert cause in result.stderr


def test_an_upgrade_keeps_the_secret_and_passes_values_on_as_text(namespace: str) -> None:
    install_pods(namespace, {})
    secret = get(namespace, "secret", "raudal-cluster")["data"]
    before = get(namespace, "statefulset", "raudal")["spec"]["template"]["metadata"]["annotations"]
    text = 'a: "b"\n---\nc\\ {{ .Release.Name }}'
    assert install(namespace, {"settings": {"broker.rack": text}, "podAnnotations": {"note": text}}).returncode == 0
    assert get(namespace, "secret", "raudal-cluster")["data"] == secret
    after = get(namespace, "statefulset", "raudal")["spec"]["template"]["metadata"]["annotations"]
    assert after["note"] == text
    assert after["checksum/settings"] != before["checksum/settings"]
    properties = get(namespace, "configmap", "raudal")["data"]["server.properties"]
    assert properties == 'broker.rack=a: "b"\\n---\\nc\\\\ {{ .Release.Name }}\n'
