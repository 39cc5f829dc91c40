# shellcheck shell=bash
# Builds the image and runs tests beside a Podman of their own. Source it from the repository's root.

source tests/clients/install.sh
PATH=$PATH:/usr/sbin:/sbin

# Points Podman at a temporary directory, which is removed when the script ends.
use_podman() {
  if ((EUID != 0)); then
    echo "${0##*/}: this needs root" >&2
    return 1
  fi
  need podman:podman runc:runc /usr/lib/podman/netavark:netavark /usr/lib/podman/aardvark-dns:aardvark-dns \
    catatonit:catatonit iptables:iptables ip:iproute2 debootstrap:debootstrap kcat:kcat openssl:openssl
  work=$(mktemp -d -t raudal-podman-XXXX)
  trap 'rm -rf "$work"' EXIT
  export CONTAINERS_CONF=$work/containers.conf CONTAINERS_STORAGE_CONF=$work/storage.conf
  cat >"$CONTAINERS_STORAGE_CONF" <<CONF
[storage]
driver = "overlay"
graphroot = "$work/storage"
runroot = "$work/run"
CONF
  # The seccomp profile and the capabilities stay Podman's defaults. The runtime is runc, because crun does not
  # support a host that has both versions of cgroups.
  cat >"$CONTAINERS_CONF" <<CONF
[containers]
cgroups = "no-conmon"
log_driver = "k8s-file"
default_ulimits = ["nofile=$(ulimit -Hn):$(ulimit -Hn)", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
tmp_dir = "$work/tmp"
[network]
network_backend = "netavark"
network_config_dir = "$work/networks"
CONF
}

# Builds the image `raudal` from deploy/Dockerfile, with RAUDAL_BIN in place of the stage that compiles, and on a base
# that debootstrap makes, so that no registry is needed.
build_image() {
  local base=$PWD/target/base-root
  if [[ ! -d $base ]]; then
    rm -rf "$base.partial"
    unshare --mount debootstrap --variant=minbase bookworm "$base.partial" >/dev/null
    mv "$base.partial" "$base"
  fi
  install -D "$RAUDAL_BIN" "$work/binary/usr/local/bin/raudal"
  strip --strip-debug "$work/binary/usr/local/bin/raudal"
  tar -C "$base" -c . | with_own_mounts podman import --quiet - base
  tar -C "$work/binary" -c . | with_own_mounts podman import --quiet - binary
  # The OCI format has no health check. Only apt uses the host's network.
  with_own_mounts podman build --quiet --format docker --layers=false --isolation chroot --network host \
    -f deploy/Dockerfile -t raudal \
    --build-arg RUN_BASE=localhost/base --build-arg BUILD_BASE=localhost/base --build-arg BINARY_SOURCE=localhost/binary .
}

# with_own_mounts COMMAND...   runs it in mount and process namespaces that take Podman's mounts and processes with them
with_own_mounts() {
  unshare --mount --pid --mount-proc --kill-child \
    sh -c 'mount --mkdir -t tmpfs tmpfs /var/lib/containers && exec catatonit -- "$@"' sh "$@"
}

# run_tests FILE [PYTEST_ARG]...   runs them in a network namespace too, where Podman's firewall rules stay
run_tests() {
  cd tests/clients || return
  with_own_mounts unshare --net sh -c 'mount -t tmpfs tmpfs /run && ip link set lo up && exec "$@"' sh \
    python -B -m pytest -p no:cacheprovider "$@"
}
