"""Waiting for a condition, with a deadline."""

import time
from collections.abc import Callable

DEADLINE_S = 60


def wait_until(
    condition: Callable[[], object], what: str, interval_s: float = 0.002, deadline_s: float = DEADLINE_S
) -> None:
    deadline = time.monotonic() + deadline_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {deadline_s} s for {what}")
        time.sleep(interval_s)
