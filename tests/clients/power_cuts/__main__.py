"""Reads the command line, and keeps the evidence of a run that fails."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import closing
from pathlib import Path

from power_cuts.history import LostDataError
from power_cuts.trial import Trial

LOST_DATA_STATUS = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/power-cuts",
        description="Cuts the power of a node under load, on a loop device, and checks what is left.",
        epilog=f"The exit status is {LOST_DATA_STATUS} if data was lost, and 1 after any other failure.",
    )
    parser.add_argument("--rounds", type=int, default=50, help="one power cut each (default: 50)")
    parser.add_argument("--seed", type=int, default=0, help="picks the load, the moments and the shards (default: 0)")
    parser.add_argument("--keep", action="store_true", help="keep the disk images and the logs even if the run passes")
    parser.add_argument("flags", nargs="*", metavar="SERVE_FLAG", help="after --, more flags for the node")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    started = time.monotonic()
    directory = Path(tempfile.mkdtemp(prefix="raudal-power-cuts-"))
    # A user who ran this through sudo must be able to read the files of a failed run.
    directory.chmod(0o755)
    print(f"{arguments.rounds} rounds with seed {arguments.seed}, in {directory}", flush=True)
    try:
        with closing(Trial(Path(os.environ["RAUDAL_BIN"]), directory, arguments.flags, arguments.seed)) as trial:
            trial.run(arguments.rounds)
    except KeyboardInterrupt:
        print(f"Interrupted. The disk images and logs are in {directory}", file=sys.stderr)
        return 1
    except LostDataError as loss:
        report_failure(directory, f"Lost data: {loss}")
        return LOST_DATA_STATUS
    except Exception:
        report_failure(directory, traceback.format_exc())
        return 1
    if not arguments.keep:
        shutil.rmtree(directory)
    print(f"Passed in {time.monotonic() - started:.0f} s.")
    return 0


def report_failure(directory: Path, reason: str) -> None:
    for log in sorted(directory.glob("*.log")):
        print(f"== The end of {log.name}", *log.read_text().splitlines()[-20:], sep="\n", file=sys.stderr)
    print(f"\n{reason}\nFailed. The disk images and logs are in {directory}", file=sys.stderr)


sys.exit(main())
