"""A Kubernetes control plane on loopback, and Podman in the place of a kubelet."""

import json
import re
import secrets
import subprocess
from base64 import b64decode
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from containers.podman import RUN, attempt, podman
from harness.commands import run
from harness.waiting import wait_until

Object = dict[str, Any]

ETCD = "http://127.0.0.1:2379"
API_SERVER = "https://127.0.0.1:6443"


def kubectl(*args: str | Path) -> str:
    return run("kubectl", "--warnings-as-errors", *args).decode()


def get(namespace: str, *what: str) -> Object:
    return json.loads(kubectl("get", "--namespace", namespace, "--output=json", *what))


class ControlPlane(ExitStack):
    """etcd, the API server, and the controllers that turn a StatefulSet into pods. It writes the file `kubeconfig`."""

    def start(self, directory: Path, kubeconfig: Path) -> None:
        self._directory = directory
        key, tokens, token = directory / "accounts.key", directory / "tokens.csv", secrets.token_hex()
        run("openssl", "genrsa", "-out", key, "2048")
        tokens.write_text(f"{token},admin,1,system:masters\n")
        cluster = {"server": API_SERVER, "certificate-authority": str(directory / "apiserver.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        kubeconfig.touch(0o600)
        kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))

        self._spawn("etcd", f"--data-dir={directory / 'etcd'}")
        self._spawn(
            "kube-apiserver",
            *(f"--etcd-servers={ETCD}", f"--cert-dir={directory}", f"--token-auth-file={tokens}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(f"--service-account-issuer={API_SERVER}", "--service-cluster-ip-range=10.96.0.0/24"),
        )
        wait_until(lambda: attempt("kubectl", "get", "--raw=/readyz").returncode == 0, "the API server", interval_s=1)
        self._spawn(
            "kube-controller-manager",
            *(f"--kubeconfig={kubeconfig}", "--controllers=statefulset,serviceaccount"),
            *("--leader-elect=false", "--secure-port=0"),
        )

    def _spawn(self, *command: str) -> None:
        log = self.enter_context((self._directory / f"{command[0]}.log").open("w"))
        self.callback(self.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).kill)


def host_name(pod: Object) -> str:
    """Returns the name that the headless service gives the pod."""
    return f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}.{pod['metadata']['namespace']}.svc"


def run_pod(pod: Object, directory: Path, *options: str) -> str:
    """Starts the pod's container with its command, variables, mounts and restrictions, and returns its name."""
    [container] = pod["spec"]["containers"]
    user, restrictions = pod["spec"]["securityContext"], container["securityContext"]
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    flags = [f"--name={pod['metadata']['name']}", f"--user={user['runAsUser']}:{user['runAsGroup']}"]
    flags += [f"--read-only={restrictions['readOnlyRootFilesystem']}", "--read-only-tmpfs=false"]
    flags += [f"--security-opt=no-new-privileges={not restrictions['allowPrivilegeEscalation']}"]
    flags += [f"--cap-drop={capability}" for capability in restrictions["capabilities"]["drop"]]
    flags += [f"--env={name}={value}" for name, value in _variables(pod).items()]
    for mount in container["volumeMounts"]:
        source = directory / pod["metadata"]["name"] / mount["name"]
        _fill_volume(pod, volumes[mount["name"]], source)
        flags.append(f"--volume={source}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}")
    podman(*RUN, "--detach", *flags, *options, f"--entrypoint={json.dumps(container['command'])}", container["image"])
    return pod["metadata"]["name"]


def _variables(pod: Object) -> dict[str, str]:
    """Resolves the references to the pod's fields and to earlier variables."""
    fields = {f"metadata.labels['{name}']": value for name, value in pod["metadata"]["labels"].items()}
    fields["metadata.name"] = pod["metadata"]["name"]
    variables: dict[str, str] = {}
    for variable in pod["spec"]["containers"][0]["env"]:
        if "valueFrom" in variable:
            value = fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        else:
            value = re.sub(
                r"\$\$|\$\((\w+)\)", lambda found: variables[found[1]] if found[1] else "$", variable["value"]
            )
        variables[variable["name"]] = value
    return variables


def _fill_volume(pod: Object, volume: Object, directory: Path) -> None:
    """Makes a directory that belongs to root and to the pod's `fsGroup`, with the files of a secret or a ConfigMap."""
    namespace = pod["metadata"]["namespace"]
    directory.mkdir(parents=True, exist_ok=True)
    run("chgrp", str(pod["spec"]["securityContext"]["fsGroup"]), directory)
    directory.chmod(0o2775)
    if source := volume.get("secret"):
        files = {name: b64decode(text) for name, text in get(namespace, "secret", source["secretName"])["data"].items()}
    elif source := volume.get("configMap"):
        files = {name: text.encode() for name, text in get(namespace, "configmap", source["name"])["data"].items()}
    else:
        return
    for name, content in files.items():
        (directory / name).write_bytes(content)
        (directory / name).chmod(source["defaultMode"])
