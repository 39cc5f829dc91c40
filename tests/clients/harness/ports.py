"""Free loopback ports that stay free while a server restarts."""

import os
import random
import socket
from pathlib import Path


def free_ports(count: int) -> range:
    """Returns consecutive free ports below the ephemeral range, where no outgoing connection can take one."""
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    # Tests that run in parallel each choose from a separate range of ports.
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    share = first_ephemeral // 2 // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    lowest = first_ephemeral // 2 + worker * share
    for _ in range(100):
        first = random.randrange(lowest, lowest + share - count)
        ports = range(first, first + count)
        if all(map(_is_free, ports)):
            return ports
    raise OSError(f"found no {count} free ports in a row")


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
