"""Reads the command line, and keeps the evidence of a run that fails."""

import argparse
import os
import shutil
import sys
import tempfile
import time
import traceback
from contextlib import closing
from itertools import islice
from pathlib import Path

from chaos import plan
from chaos.network import Network
from chaos.soak import Soak
from chaos.trial import Trial
from harness.cluster import Cluster


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/chaos", description="Runs three nodes under load through rounds of faults."
    )
    parser.add_argument("--rounds", type=int, default=100, help="one fault each; nine have every kind (default: 100)")
    parser.add_argument(
        "--soak", type=float, metavar="MINUTES", help="run every feature for this long, and watch for leaks"
    )
    parser.add_argument("--seed", type=int, default=0, help="picks the faults' order and victims (default: 0)")
    parser.add_argument("--keep", action="store_true", help="keep the data and the logs even if the run passes")
    parser.add_argument("flags", nargs="*", metavar="SERVE_FLAG", help="after --, more flags for every node")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    started = time.monotonic()
    with closing(Network()) as network:
        directory = Path(tempfile.mkdtemp(prefix="raudal-chaos-"))
        length = f"{arguments.soak} minutes" if arguments.soak else f"{arguments.rounds} rounds"
        print(f"{length} with seed {arguments.seed}, in {directory}", flush=True)
        try:
            with closing(Cluster(Path(os.environ["RAUDAL_BIN"]), directory, network.hosts)) as cluster:
                rounds = plan.rounds(arguments.seed)
                if arguments.soak:
                    Soak(cluster, network).run_for(arguments.soak, rounds, arguments.flags)
                else:
                    Trial(cluster, network).run(islice(rounds, arguments.rounds), arguments.flags)
        except Exception:
            print(flush=True)
            traceback.print_exc()
            for log in sorted(directory.glob("*.log")):
                print(f"== The end of {log.name}", *log.read_text().splitlines()[-20:], sep="\n", file=sys.stderr)
            print(f"Failed. The nodes' data and logs are in {directory}", file=sys.stderr)
            return 1
    if not arguments.keep:
        shutil.rmtree(directory)
    print(f"Passed in {time.monotonic() - started:.0f} s.")
    return 0


sys.exit(main())
