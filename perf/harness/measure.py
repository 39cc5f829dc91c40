"""`perf/run`: measures the chosen rows in alternating rounds, and saves each sample as it comes."""

import argparse
import os
import resource
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from . import host, tables
from .lab import Lab
from .options import PUBLISHED_RESULTS, ROOT, MeasurementError, Options, format_cpus, parse_cpus
from .results import Results, Sample
from .rows import CLUSTER_GROUPS, DEFAULT_ROUNDS, ROWS, Row, cluster_warmers, tls_warmers, warmers
from .variants import BASELINE, KAFKA, RAUDAL, UNSYNCED, fsync_mode

SCRATCH = ROOT / "target" / "perf"

# A round, a row and a variant.
Job = tuple[int, Row, str]


def names(text: str) -> list[str]:
    return text.split(",")


def parse_args() -> argparse.Namespace:
    listing = "\n".join(f"  {row.group:<15} {DEFAULT_ROUNDS[row.group]} {row.name:<23} {row.title}" for row in ROWS)
    parser = argparse.ArgumentParser(
        prog="perf/run",
        description=__doc__,
        epilog=f"groups, their rounds, and rows:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    flag = parser.add_argument
    flag("--groups", type=names, default=[], metavar="LIST", help="default: all, unless --rows is given")
    flag("--rows", type=names, default=[], metavar="LIST")
    flag("--brokers", type=names, default=[KAFKA, RAUDAL], metavar="LIST", help="default: kafka,raudal")
    flag("--rounds", type=int, metavar="N", help="default: as listed below")
    flag("--binary", type=Path, metavar="PATH", help="the raudal to measure; default: build a release")
    flag(
        "--baseline",
        type=Path,
        metavar="PATH",
        help="an older raudal to run with --fsync never wherever this one does; printed, but never published",
    )
    flag("--generator", type=Path, metavar="PATH", help="the raudal that makes the load; default: --binary")
    flag("--java", metavar="PATH", help="default: $JAVA, or the newest installed")
    flag("--broker-cpus", type=parse_cpus, metavar="LIST", help="default: the first CPU")
    flag("--load-cpus", type=parse_cpus, metavar="LIST", help="default: the last CPU")
    flag("--duration", type=float, default=3, metavar="S", help="of a measured window (3); latency takes 4×")
    flag("--warmup", type=float, default=1, metavar="S", help="before each window (1)")
    flag("--kafka-warmup", type=float, default=90, metavar="S", help="of load before Kafka is pinned (90)")
    flag("--cluster-warmup", type=float, default=300, metavar="S", help="the same for three Kafka nodes (300)")
    flag("--data-fraction", type=float, default=1, metavar="X", help="shrinks stored data, for smoke tests")
    flag("--serve-args", type=shlex.split, default=[], metavar="=ARGS", help="more flags for raudal serve")
    flag("--sweep", action="append", metavar="=ARGS", help="serve flags to sweep in place of the grid; repeats")
    flag("--kafka-set", action="append", default=[], metavar="KEY=VALUE", help="a Kafka setting; repeats")
    flag("--work-dir", type=Path, default=SCRATCH, metavar="DIR", help="for the brokers' data")
    flag("--port", type=int, default=29092, help="the first of the loopback ports to use (29092)")
    flag(
        "--results",
        type=Path,
        metavar="FILE",
        help="merge into this file; default: perf/results.json, but target/perf/trial.json with one broker,"
        " --serve-args, --sweep or --data-fraction",
    )
    args = parser.parse_args()
    known = {"groups": set(DEFAULT_ROUNDS), "rows": {row.name for row in ROWS}, "brokers": {KAFKA, RAUDAL}}
    for kind, choices in known.items():
        if unknown := set(getattr(args, kind)) - choices:
            parser.error(f"unknown {kind}: {', '.join(sorted(unknown))}")
    if args.baseline and not os.access(args.baseline, os.X_OK):
        parser.error(f"--baseline {args.baseline} is not an executable")
    cpus = sorted(os.sched_getaffinity(0))
    args.broker_cpus, args.load_cpus = args.broker_cpus or cpus[:1], args.load_cpus or cpus[-1:]
    if set(args.broker_cpus) & set(args.load_cpus) or not {*args.broker_cpus, *args.load_cpus} <= set(cpus):
        parser.error(f"--broker-cpus and --load-cpus must be separate parts of {format_cpus(cpus)}")
    return args


def chosen_rows(args: argparse.Namespace) -> list[Row]:
    everything = not args.rows and not args.groups
    rows = [row for row in ROWS if everything or row.name in args.rows or row.group in args.groups]
    if args.baseline:
        rows = [replace(row, variants=(*row.variants, BASELINE)) if UNSYNCED in row.variants else row for row in rows]
    return [replace(row, variants=(*args.sweep,)) if args.sweep and row.group == "sweep" else row for row in rows]


def schedule(rows: list[Row], brokers: list[str], rounds: int | None) -> list[Job]:
    """Orders the samples. Cluster rows come last, with all of Kafka's together, so that it is warmed only once."""

    def stage(job: Job) -> tuple[int, ...]:
        _, row, variant = job
        return (variant != KAFKA, CLUSTER_GROUPS.index(row.group)) if row.group in CLUSTER_GROUPS else ()

    return sorted(alternate(rows, brokers, rounds), key=stage)


def alternate(rows: list[Row], brokers: list[str], rounds: int | None) -> Iterator[Job]:
    """A row's variants run back to back, and swap their order each round, so that drift hits both."""
    for index in range(rounds or max(DEFAULT_ROUNDS.values())):
        for row in (row for row in rows if index < (rounds or DEFAULT_ROUNDS[row.group])):
            for variant in reversed(row.variants) if index % 2 else row.variants:
                if (KAFKA if variant == KAFKA else RAUDAL) in brokers:
                    yield index + 1, row, variant


def options_from(args: argparse.Namespace) -> Options:
    if args.binary is None:
        subprocess.run(["cargo", "build", "--release", "--target-dir", "target"], cwd=ROOT, check=True)
    binary = (args.binary or ROOT / "target" / "release" / "raudal").resolve()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    return Options(
        binary=binary,
        baseline=args.baseline.resolve() if args.baseline else None,
        generator=(args.generator or binary).resolve(),
        java=args.java or host.find_java(),
        broker_cpus=args.broker_cpus,
        load_cpus=args.load_cpus,
        work_dir=args.work_dir.resolve(),
        port=args.port,
        duration_s=args.duration,
        warmup_s=args.warmup,
        kafka_warmup_s=args.kafka_warmup,
        cluster_warmup_s=args.cluster_warmup,
        data_fraction=args.data_fraction,
        serve_args=args.serve_args,
        kafka_settings=args.kafka_set,
    )


def describe(options: Options, kafka_groups: set[str]) -> dict[str, str]:
    commit = host.first_line("git", "-C", ROOT, "rev-parse", "--short", "HEAD")
    if host.first_line("git", "-C", ROOT, "status", "--porcelain", "src", "Cargo.toml", "Cargo.lock"):
        commit += " (modified)"
    setup = host.hardware(options.work_dir) | {
        "CPUs": f"broker on {format_cpus(options.broker_cpus)}, load on {format_cpus(options.load_cpus)}",
        "Window": f"{options.duration_s:g} s after {options.warmup_s:g} s of warm-up",
        "Raudal": " ".join([f"commit {commit}", *options.serve_args]),
    }
    if kafka_groups:
        version = " ".join([os.environ.get("KAFKA_VERSION", "4.4.0"), *options.kafka_settings])
        java = host.first_line(options.java, "--version")
        if kafka_groups - set(CLUSTER_GROUPS):
            setup["Kafka"] = f"{version} on {java}, warmed for {options.kafka_warmup_s:g} s"
        if "replication" in kafka_groups:
            setup["Kafka, three nodes"] = f"{version} on {java}, warmed for {options.cluster_warmup_s:g} s"
    if options.data_fraction != 1:
        setup["Stored data"] = f"{options.data_fraction:g} of what the rows state"
    return setup


def one_line(row: Row, sample: Sample) -> str:
    usual = [
        "requests_per_s",
        "mb_per_s",
        "anon_mib",
        "broker_percent",
        "generator_percent",
        "compiler_percent",
    ]
    keys = dict.fromkeys([measure.key for measure in row.measures] + usual)
    line = " ".join(f"{key}={tables.number(sample[key])}" for key in keys if key in sample)
    return line + (" (the generator was the limit)" if sample.get("generator_bound") else "")


def main() -> int:
    args = parse_args()
    options, rows = options_from(args), chosen_rows(args)
    is_trial = len(set(args.brokers)) < 2 or options.serve_args or args.sweep or options.data_fraction != 1
    results = Results(args.results or (SCRATCH / "trial.json" if is_trial else PUBLISHED_RESULTS))
    for row in rows:
        results.retain(row.name, row.variants)
    # The baseline's samples have a file of their own, so that they cannot reach the docs.
    baseline = Results(options.work_dir / "baseline.json")
    jobs = schedule(rows, args.brokers, args.rounds)
    modes = {variant: fsync_mode(variant, options) for _, _, variant in jobs}
    run = datetime.now(UTC).isoformat(timespec="milliseconds")
    setup = describe(options, {row.group for _, row, variant in jobs if variant == KAFKA})

    # The harness and the load generators that it starts must not run on the broker's CPUs.
    os.sched_setaffinity(0, options.load_cpus)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    started_s, failures = time.monotonic(), []
    with Lab(options, warmers(rows), tls_warmers(rows), cluster_warmers(rows)) as lab:
        for round_number, row, variant in jobs:
            label, sample = f"round {round_number} {row.name} [{variant}]", None
            try:
                sample = row.experiment(lab, variant)
                outcome = one_line(row, sample)
            except (MeasurementError, OSError, subprocess.SubprocessError) as error:
                failures.append(label)
                outcome = f"FAILED: {error}"
            destination = baseline if variant == BASELINE else results
            destination.add(run, setup, row.name, variant, sample, modes[variant])
            print(f"{time.monotonic() - started_s:5.0f} s  {label} {outcome}", flush=True)
    shown = [f"{name}\n\n{table}" for name, table in tables.measured(results, rows).items() if table]
    if options.baseline:
        shown.append(f"baseline\n\n{tables.against_baseline(results, baseline, rows)}")
    print("", *shown, f"saved in {results.path}", sep="\n\n")
    if failures:
        print(f"error: these failed: {'; '.join(failures)}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except MeasurementError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted: the samples so far are saved")
