"""Names the variants that a row compares. A variant is a broker with a set of flags."""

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
# This variant has the same durability as Kafka's default.
UNSYNCED = "raudal --fsync never"
# This variant is the older binary that --baseline names.
BASELINE = "baseline --fsync never"
# In a sweep, each variant is named by its flags. This is the name of the variant that has none.
DEFAULT_FLAGS = "default flags"

DURABLE_MODE = "always"


def serve_flags(variant: str) -> list[str]:
    return ["--fsync", "never"] if variant in (UNSYNCED, BASELINE) else []


def options_for(variant: str, options: Options) -> Options:
    """Returns a variant's options. The baseline gets no --serve-args, because an older binary may not know them."""
    if variant != BASELINE:
        return options
    assert options.baseline is not None
    return replace(options, binary=options.baseline, serve_args=[])


def fsync_mode(variant: str, options: Options) -> str | None:
    """Returns the `--fsync` mode that a variant of Raudal runs in, or None for Kafka."""
    if variant == KAFKA:
        return None
    options = options_for(variant, options)
    named: list[str] = re.findall(r"--fsync[ =](\w+)", " ".join([variant, *options.serve_args]))
    return named[-1] if named else os.environ.get("RAUDAL_FSYNC") or default_fsync_mode(options.binary)


@functools.cache
def default_fsync_mode(binary: Path) -> str:
    """Reads the default from the binary's help, since --binary may name a release that had another default."""
    usage = subprocess.run([binary, "serve", "--help"], capture_output=True, text=True, timeout=30, check=True).stdout
    if found := re.search(r"^\s*--fsync <.*?\[default: (always|interval|never)\]", usage, re.DOTALL | re.MULTILINE):
        return found[1]
    raise MeasurementError(f"{binary} serve --help names no default for --fsync")
