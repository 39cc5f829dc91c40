"""Reads the command line, and keeps the evidence of a run that fails."""

import argparse
import os
import shutil
import signal
import tempfile
from contextlib import closing
from pathlib import Path

from disk_failures.trial import FAULTS, Trial


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/disk-failures", description="Breaks one of a node's two disks under load, and checks what is left."
    )
    parser.add_argument("--only", choices=FAULTS, help="inject only this fault")
    parser.add_argument("flags", nargs="*", metavar="SERVE_FLAG", help="after --, more flags for the nodes")
    arguments = parser.parse_args()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    directory = Path(tempfile.mkdtemp(prefix="raudal-disk-failures-"))
    # A user who ran this through sudo must be able to read the files of a failed run.
    directory.chmod(0o755)
    print(f"The disk images and logs are in {directory}, and stay there after a failure.", flush=True)
    with closing(Trial(Path(os.environ["RAUDAL_BIN"]), directory)) as trial:
        trial.start(arguments.flags)
        for fault in [arguments.only] if arguments.only else FAULTS:
            print(f"{fault}: all {trial.run(fault)} acknowledged records were read back.", flush=True)
    shutil.rmtree(directory)
    print("Passed.")


main()
