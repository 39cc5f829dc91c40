"""The brokers that a row compares, and the flags that each of them runs with."""

import functools
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

from .options import MeasurementError, Options

# These two run with their defaults, so Raudal syncs before it acknowledges and Kafka does not.
KAFKA = "kafka"
RAUDAL = "raudal"
# This one promises what Kafka's default promises.
UNSYNCED = "raudal --fsync never"
# This one is the older binary that --baseline names.
BASELINE = "baseline --fsync never"
# In a sweep, where every other variant is a list of flags, this one has none.
DEFAULT_FLAGS = "default flags"

DURABLE_MODE = "always"


def serve_flags(variant: str) -> list[str]:
    return ["--fsync", "never"] if variant in (UNSYNCED, BASELINE) else []


def options_for(variant: str, options: Options) -> Options:
    """The baseline gets no --serve-args, because an older binary may not know them."""
    if variant != BASELINE:
        return options
    assert options.baseline is not None
    return replace(options, binary=options.baseline, serve_args=[])


def fsync_mode(variant: str, options: Options) -> str | None:
    """The mode that a variant of Raudal runs in, which is saved with its figures. It is None for Kafka."""
    if variant == KAFKA:
        return None
    options = options_for(variant, options)
    named: list[str] = re.findall(r"--fsync[ =](\w+)", " ".join([variant, *options.serve_args]))
    return named[-1] if named else os.environ.get("RAUDAL_FSYNC") or default_fsync_mode(options.binary)


@functools.cache
def default_fsync_mode(binary: Path) -> str:
    """Asks the binary, since --binary may name a release that had another default."""
    usage = subprocess.run([binary, "serve", "--help"], capture_output=True, text=True, timeout=30, check=True).stdout
    if found := re.search(r"^\s*--fsync <.*?\[default: (always|interval|never)\]", usage, re.DOTALL | re.MULTILINE):
        return found[1]
    raise MeasurementError(f"{binary} serve --help names no default for --fsync")
