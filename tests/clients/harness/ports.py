"""Free loopback ports that stay free while a server restarts."""

import random
import socket
from pathlib import Path


def free_ports(count: int) -> range:
    """Consecutive ports below the ephemeral range, where no outgoing connection can take one."""
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for _ in range(100):
        first = random.randrange(first_ephemeral // 2, first_ephemeral - count)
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
