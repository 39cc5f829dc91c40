"""Every workload that the harness knows, with what it measures and its target."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from . import experiments, groups, host, transactions
from .compaction import compaction
from .experiments import Load
from .lab import KAFKA, RAUDAL, Lab, Warmer
from .replication import UNREPLICATED, Failover, Replicated
from .results import Sample


@dataclass(frozen=True)
class Measure:
    key: str
    title: str
    # How many times better than Kafka. It is None for a row that only informs.
    target: float | None = None
    # Replaces the row's title, where one experiment serves several lines of a table.
    workload: str | None = None
    # In place of a target against Kafka: the most that Raudal may show in any round.
    limit: float | None = None

    @property
    def higher_is_better(self) -> bool:
        return self.key.endswith(("_per_s", "_per_cpu_s"))


@dataclass(frozen=True)
class Row:
    name: str
    group: str
    title: str
    experiment: Callable[[Lab, str], Sample]
    measures: tuple[Measure, ...] = ()
    # Every variant but "kafka" runs Raudal.
    variants: tuple[str, ...] = (KAFKA, RAUDAL)


def per_request(target: float | None = None) -> tuple[Measure, ...]:
    return (Measure("cpu_us_per_request", "broker CPU, µs per request", target),)


def per_gib(target: float | None = None) -> tuple[Measure, ...]:
    return (Measure("cpu_s_per_gib", "broker CPU, s per GiB", target),)


SMALL = Load("produce --batch-size 0 --connections 16", record_bytes=100)
BATCHED = Load("produce --batch-size 16KiB --connections 8")
FETCHED = Load("consume --fetch-size 16KiB --connections 4 --fill 128MiB")
WIDE = Load("produce --batch-size 0 --partitions-per-request 50 --connections 4")
CROWDED = Load("produce --batch-size 0 --in-flight 1")
SYNCED = Load("produce --batch-size 0 --connections 16 --partitions 4", synced=True)
# Long enough for p99.9 to rest on more than ten records.
END_TO_END = Load("e2e --batch-size 0", rate_per_s=1000, length=4)
TRICKLE = Load("produce --batch-size 0", rate_per_s=1000, length=1.5)


def plus(base: Load, flags: str) -> Load:
    return replace(base, flags=f"{base.flags} {flags}")


SWEEP_GRID = tuple(
    f"--append-io {append_io} --fsync {fsync}"
    for fsync in ("never", "interval", "always")
    for append_io in ("auto", "ring", "inline")
)
DISK_GRID = ("--fsync interval", "--fsync interval --preallocate-bytes 0", "--fsync interval --writeback-bytes 8388608")
IDLE = "Idle, one shard"
RESUMING = (Measure("resume_s", "time until writes resume, s", limit=3),)

# fmt: off
ROWS = (
    Row("produce-small", "produce", "Produce, one 100 B record per request, 16 connections",
        SMALL, per_request(8)),
    Row("produce-16k", "produce", "Produce, 16 KiB batches of 1 KB records, 8 connections",
        replace(BATCHED, equal_bytes=True), per_gib(4)),
    Row("produce-16k-100b", "produce", "Produce, 16 KiB batches of 100 B records, 8 connections",
        replace(BATCHED, record_bytes=100, equal_bytes=True), per_gib(4)),
    Row("produce-1m", "produce", "Produce, 1 MB batches, 4 connections",
        Load("produce --batch-size 1MB --connections 4", warmup=0.3, equal_bytes=True), per_gib(2.2)),
    Row("produce-partitions", "produce", "Produce to 1,000 partitions, 50 × 1 KB per request",
        plus(WIDE, "--partitions 1000"), per_gib(4)),
    Row("produce-connections", "produce", "Produce, 1,000 connections, 1 KB, one in flight each",
        plus(CROWDED, "--connections 1000"), per_request(3)),
    Row("produce-synced", "produce", "Produce, synced, 1 KB, 16 connections, 4 partitions",
        SYNCED, (Measure("requests_per_s", "requests per second", 12),)),
    Row("fetch-16k", "fetch", "Fetch, 16 KiB per reply, from the page cache",
        FETCHED, per_gib(4)),
    Row("fetch-1m", "fetch", "Fetch, 1 MiB per reply",
        Load("consume --fetch-size 1MiB --connections 4 --fill 128MiB"), per_gib(1.4)),
    Row("e2e", "latency", "End to end, 1 KB at 1,000 per second", END_TO_END,
        (Measure("e2e_p50_ms", "p50, ms", 2), Measure("e2e_p99_ms", "p99, ms", 5),
         Measure("e2e_p99_9_ms", "p99.9, ms", 5))),
    Row("start", "lifecycle", "Start on an empty directory", experiments.start_and_idle,
        (Measure("start_s", "time to first reply, s", 40),
         Measure("anon_mib", "anonymous memory, MiB", 20, IDLE),
         Measure("idle_percent", "CPU, % of a core", None, IDLE))),
    Row("restart", "lifecycle", "Restart after `kill -9` with 2 GiB stored", experiments.restart,
        (Measure("restart_s", "time to first acknowledgement, s", 20),)),

    Row("produce-zstd", "extra", "Produce, 16 KiB batches, zstd",
        plus(BATCHED, "--compression zstd"), per_gib()),
    Row("produce-lz4", "extra", "Produce, 16 KiB batches, lz4",
        plus(BATCHED, "--compression lz4"), per_gib()),
    Row("produce-synced-threads", "extra", "Produce, synced, Kafka with an I/O thread per partition",
        replace(SYNCED, kafka_io_threads=4, length=0.7), (Measure("requests_per_s", "requests per second"),)),
    Row("cold-read", "extra", "A consumer of cold data beside a producer of 1,000 per second",
        TRICKLE.beside_cold_reader,
        (Measure("ack_p99_ms", "producer's p99, ms"), Measure("cold_mb_per_s", "consumer's MB per second"))),

    Row("cross-check", "java", "1,000,000 × 1 KiB on one connection", experiments.cross_check,
        (Measure("cpu_s", "broker CPU under `ProducerPerformance`, s"),
         Measure("bench_cpu_s", "broker CPU under `raudal bench`, s"))),
    Row("keyed", "java", "One keyed Java producer, 8 partitions", experiments.keyed_java_producer,
        (*per_gib(), Measure("request_bytes", "bytes per request"), Measure("produce_requests", "requests"),
         Measure("cross_shard_messages", "cross-shard messages")), tuple(experiments.KEYED_VARIANTS)),

    Row("compaction", "compaction", "Compacting 2 GiB with 5 million keys", compaction,
        (Measure("compacted_mb_per_s", "MB of log per second"), Measure("anon_mib", "most anonymous memory, MiB"),
         Measure("quiet_p99_ms", "producer's p99 before, ms"), Measure("usual_p99_ms", "in the median window, ms"),
         Measure("worst_p99_ms", "in the worst window, ms"))),

    Row("commits", "groups", "Offset commits from 16 groups, one in flight each", groups.commits,
        (Measure("commits_per_cpu_s", "commits per broker CPU-second", 5),
         Measure("requests_per_s", "commits per second"))),
    Row("settle", "groups", "200 members share 1,000 partitions", groups.settle,
        (Measure("classic_s", "classic protocol: time to settle, s", 1),
         Measure("classic_cpu_s", "classic protocol: broker CPU, s"),
         Measure("consumer_s", "consumer protocol: time to settle, s", 1),
         Measure("consumer_cpu_s", "consumer protocol: broker CPU, s"))),

    Row("transactions", "transactions", "Transactions of 4 × 100 B over 2 partitions, 64 producers",
        transactions.small_transactions,
        (Measure("commits_per_cpu_s", "transactions per broker CPU-second", 5),
         Measure("requests_per_s", "transactions per second"))),

    Row("tls-produce", "tls", "Produce over TLS, 16 KiB batches of 1 KB records, 8 connections",
        replace(BATCHED, uses_tls=True, equal_bytes=True, most_bytes=host.GIB), per_gib(3)),
    Row("tls-fetch", "tls", "Fetch over TLS, 16 KiB per reply, from the page cache",
        replace(FETCHED, uses_tls=True), per_gib(3)),

    Row("replicated-16k", "replication", "Produce, 16 KiB batches of 1 KB records, 8 connections",
        Replicated(BATCHED), (Measure("cpu_s_per_gib", "CPU of all brokers, s per GiB", 5),),
        (KAFKA, RAUDAL, UNREPLICATED)),
    Row("replicated-latency", "replication", "Produce, 1 KB at 500 requests per second, 8 connections",
        Replicated(Load("produce --batch-size 0 --connections 8", rate_per_s=500, length=2)),
        (Measure("ack_p50_ms", "p50, ms"), Measure("ack_p99_ms", "p99, ms", 5),
         Measure("requests_per_s", "acknowledged per second"))),
    Row("failover", "failover", "`kill -9` of the leader", Failover(kills_controller=False), RESUMING),
    Row("failover-controller", "failover", "`kill -9` of a leader that is the controller",
        Failover(kills_controller=True), RESUMING),

    Row("idle-partitions", "scaling", "2,000 idle partitions", experiments.idle_partitions,
        (Measure("partition_kib", "anonymous memory, KiB each"),), (RAUDAL,)),
    Row("scale-partitions", "scaling", "From 1,000 to 10,000 partitions",
        replace(WIDE, warmup=2).with_bench_flags, per_request(), ("--partitions 1000", "--partitions 10000")),
    Row("scale-connections", "scaling", "From 500 to 5,000 connections",
        CROWDED.with_bench_flags, per_request(), ("--connections 500", "--connections 5000")),
    Row("scale-stored", "scaling", "From 1 to 10 GiB stored",
        SMALL.with_stored, per_request(), ("1 GiB", "10 GiB")),

    Row("sweep-small", "sweep", "100 B requests", replace(SMALL, length=0.6, warmup=0.3).with_serve_flags,
        (Measure("requests_per_s", "per second"), Measure("cpu_us_per_request", "CPU µs each")), SWEEP_GRID),
    Row("sweep-16k", "sweep", "16 KiB batches", replace(BATCHED, length=0.6, warmup=0.3).with_serve_flags,
        (Measure("mb_per_s", "MB per second"), Measure("cpu_s_per_gib", "CPU s per GiB"),
         Measure("ack_max_ms", "longest wait, ms")), SWEEP_GRID),
    Row("sweep-e2e", "sweep", "End to end", replace(END_TO_END, length=0.6, warmup=0.3).with_serve_flags,
        (Measure("e2e_p50_ms", "p50, ms"), Measure("e2e_p99_ms", "p99, ms")), SWEEP_GRID),
    Row("disk-burst", "sweep-disk", "1 MB batches, flat out",
        Load("produce --batch-size 1MB --connections 4", warmup=0.3).with_serve_flags,
        (Measure("mb_per_s", "MB per second"), Measure("cpu_s_per_gib", "CPU s per GiB")), DISK_GRID),
    Row("disk-steady", "sweep-disk", "16 KiB batches at 150 MB per second",
        replace(BATCHED, rate_per_s=150_000, warmup=0.3).with_serve_flags,
        (Measure("ack_p50_ms", "p50, ms"), Measure("ack_p99_ms", "p99, ms")), DISK_GRID),
)
# fmt: on

# The groups that hold no target against Kafka and take long get one round unless asked for more.
DEFAULT_ROUNDS = {"produce": 3, "fetch": 3, "latency": 3, "lifecycle": 3, "extra": 3, "groups": 3}
DEFAULT_ROUNDS |= {"java": 1, "compaction": 1, "scaling": 1, "sweep": 1, "sweep-disk": 3}
DEFAULT_ROUNDS |= {"transactions": 3, "tls": 3, "replication": 3, "failover": 2}
# In the order in which they run: a kill leaves a cold JVM behind.
CLUSTER_GROUPS = ("replication", "failover")
# The groups whose load is not that of `raudal bench`.
OWN_WARMERS: dict[str, Warmer] = {"groups": groups.commit_for, "transactions": transactions.transact_for}


def warmers(rows: list[Row]) -> list[Warmer]:
    """What Kafka should have compiled before `rows` are measured."""
    rows = [row for row in rows if row.group != "tls"]
    loads = [row.experiment for row in rows if isinstance(row.experiment, Load)]
    if any(row.group not in (*OWN_WARMERS, *CLUSTER_GROUPS) for row in rows):
        loads += [BATCHED, END_TO_END]
    distinct: list[Warmer] = [*{load.flat_out() + load.kafka_flags(): load.warm for load in loads}.values()]
    return distinct + [warmer for group, warmer in OWN_WARMERS.items() if any(row.group == group for row in rows)]


def tls_warmers(rows: list[Row]) -> list[Warmer]:
    return [row.experiment.warm for row in rows if isinstance(row.experiment, Load) and row.experiment.uses_tls]


def cluster_warmers(rows: list[Row]) -> list[Warmer]:
    return [row.experiment.warm for row in rows if isinstance(row.experiment, Replicated)]
