"""Removes each test's containers and volumes."""

from collections.abc import Iterator

import pytest

from containers.podman import log_of, podman


@pytest.fixture(autouse=True)
def empty_engine() -> Iterator[None]:
    yield
    for container in podman("ps", "--all", "--format={{.Names}}").split():
        print(f"== {container}", log_of(container), sep="\n")
    podman("pod", "rm", "--all", "--force", "--time=0")
    podman("rm", "--all", "--force", "--time=0")
    podman("volume", "rm", "--all")
