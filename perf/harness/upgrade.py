"""Reads results that were saved before each series named its fsync mode."""

from typing import Any

from .variants import KAFKA

# These rows then wrote to one partition, so their figures are those of another workload.
# The end-to-end sweep goes with them, because it shares their table.
SINCE_SPREAD = (
    "produce-small",
    "produce-16k",
    "produce-16k-100b",
    "produce-1m",
    "produce-connections",
    "replicated-16k",
    "sweep-small",
    "sweep-16k",
    "sweep-e2e",
)
# Every row that is not named here ran with `--fsync never`.
ROWS_BY_MODE = {
    "always": ("produce-synced", "produce-synced-threads"),
    "interval": (
        "start",
        "restart",
        "settle",
        "idle-partitions",
        "failover",
        "failover-controller",
        "disk-burst",
        "disk-steady",
    ),
}


def upgrade(row: str, variants: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    mode = next((mode for mode, rows in ROWS_BY_MODE.items() if row in rows), "never")
    return {
        variant: {"fsync": None if variant == KAFKA else mode, **series}
        for variant, series in variants.items()
        if "fsync" in series or row not in SINCE_SPREAD
    }
