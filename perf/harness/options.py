"""Holds the options of one run of the harness."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PUBLISHED_RESULTS = ROOT / "perf" / "results.json"
KAFKA_SCRIPT = ROOT / "scripts" / "kafka"


class MeasurementError(Exception):
    """One measurement failed. The others can go on."""


@dataclass(frozen=True)
class Options:
    binary: Path
    baseline: Path | None
    generator: Path
    java: str
    broker_cpus: list[int]
    load_cpus: list[int]
    work_dir: Path
    port: int
    duration_s: float
    warmup_s: float
    kafka_warmup_s: float
    cluster_warmup_s: float
    data_fraction: float
    serve_args: list[str]
    kafka_settings: list[str]

    @property
    def all_cpus(self) -> list[int]:
        return self.broker_cpus + self.load_cpus


def parse_cpus(text: str) -> list[int]:
    """Reads a list such as 2,4-7."""
    cpus: list[int] = []
    for part in text.split(","):
        first, _, last = part.partition("-")
        cpus += range(int(first), int(last or first) + 1)
    if not cpus:
        raise ValueError(text)
    return cpus


def format_cpus(cpus: list[int]) -> str:
    return ",".join(map(str, cpus))
