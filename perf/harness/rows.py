"""Lists every workload, called a row, and the figures that are reported for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from . import experiments, groups, growth, host, lifecycle_scale, tiering, transactions
from .balancing import balancing
from .compaction import compaction
from .experiments import Load
from .lab import Lab, Warmer
from .queues import Queue
from .replication import UNREPLICATED, Failover, Replicated
from .results import Sample
from .tailing import Tailed
from .variants import DEFAULT_FLAGS, KAFKA, RAUDAL, UNSYNCED


@dataclass(frozen=True)
class Measure:
    key: str
    title: str
    # If set, this replaces the row's title, for an experiment that measures more than one workload.
    workload: str | None = None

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

    @property
    def kafka_syncs(self) -> bool:
        return isinstance(self.experiment, Load) and self.experiment.kafka_syncs


CPU_PER_REQUEST = Measure("cpu_us_per_request", "broker CPU, µs per request")
CPU_PER_GIB = Measure("cpu_s_per_gib", "broker CPU, s per GiB")
REQUEST_RATE = Measure("requests_per_s", "requests per second")
BYTE_RATE = Measure("mb_per_s", "MB per second")
BY_REQUESTS = (CPU_PER_REQUEST, REQUEST_RATE)
BY_BYTES = (CPU_PER_GIB, BYTE_RATE)
BOTH_MODES = (KAFKA, RAUDAL, UNSYNCED)

SMALL = Load("produce --batch-size 0 --connections 16", record_bytes=100)
BATCHED = Load("produce --batch-size 16KiB --connections 8")
LARGE = Load("produce --batch-size 1MB --connections 4", warmup=0.3)
FETCHED = Load("consume --fetch-size 16KiB --connections 4 --partitions 4 --fill 512MiB")
WIDE = Load("produce --batch-size 0 --partitions-per-request 50 --connections 4")
CROWDED = Load("produce --batch-size 0 --in-flight 1")
SYNCED = Load("produce --batch-size 0 --connections 16 --partitions 4", kafka_syncs=True)
# The window is long enough that more than ten records lie above the p99.9.
END_TO_END = Load("e2e --batch-size 0", rate_per_s=1000, length=4)
TRICKLE = Load("produce --batch-size 0", rate_per_s=1000, length=1.5)
# The batches are those of keyed Java producers, which linger for 5 ms by default. Each partition rolls once a minute.
STEADY = Load(
    "e2e --connections 4 --key-size 8 --partitions 100 --partitions-per-request 100 --groups 3 --fetch-size 50MiB"
    " --topic-config segment.bytes=67108864 --topic-config retention.bytes=67108864",
    rate_per_s=100_000,
    linger_ms=5,
    length=200,
    warmup=5,
)


def plus(base: Load, flags: str) -> Load:
    return replace(base, flags=f"{base.flags} {flags}")


# One partition would flatter a broker that syncs, because all requests would share one file's sync.
SPREAD_SMALL = plus(SMALL, "--partitions 16")
SPREAD_BATCHED = plus(BATCHED, "--partitions 8")
SPREAD_WIDE = plus(WIDE, "--partitions 1000")
EQUAL_BATCHED = replace(SPREAD_BATCHED, equal_bytes=True)
EQUAL_LARGE = replace(plus(LARGE, "--partitions 4"), equal_bytes=True)

SWEEP_GRID = (
    "--fsync always",
    *(f"--fsync {fsync} --append-io {append_io}" for fsync in ("interval", "never") for append_io in ("auto", "ring")),
)
# `--journal-writes-in-flight 1` repeats the default, and so shows how much two runs differ by chance.
JOURNAL_GRID = (
    DEFAULT_FLAGS,
    "--journal-bytes 67108864",
    "--tail-memory-bytes 8388608",
    "--journal-max-batch-bytes 0",
    "--journal-writes-in-flight 1",
    "--journal-writes-in-flight 2",
)
DISK_GRID = (DEFAULT_FLAGS, "--preallocate-bytes 0", "--writeback-bytes 8388608")
IO_GRID = ("--io uring", "--io threads")
SWEPT_REQUESTS = (Measure("requests_per_s", "per second"), Measure("cpu_us_per_request", "CPU µs each"))
SWEPT_BYTES = (BYTE_RATE, Measure("cpu_s_per_gib", "CPU s per GiB"))
IDLE = "Idle, one shard"
BARE_WRITE = "For scale, without a broker: a synced write of 4 KiB at 1,000 per second"
BY_RECORDS = (
    Measure("cpu_us_per_record", "broker CPU, µs per acknowledged record"),
    Measure("records_per_s", "records per second"),
)
RESUMING = (Measure("resume_s", "time until writes resume, s"),)

# fmt: off
ROWS = (
    Row("produce-small", "produce", "Produce, one 100 B record per request, 16 connections, 16 partitions",
        SPREAD_SMALL, BY_REQUESTS, BOTH_MODES),
    Row("produce-16k", "produce", "Produce, 16 KiB batches of 1 KB records, 8 connections, 8 partitions",
        EQUAL_BATCHED, BY_BYTES, BOTH_MODES),
    Row("produce-16k-100b", "produce", "Produce, 16 KiB batches of 100 B records, 8 connections, 8 partitions",
        replace(SPREAD_BATCHED, record_bytes=100, equal_bytes=True), BY_BYTES, BOTH_MODES),
    Row("produce-1m", "produce", "Produce, 1 MB batches, 4 connections, 4 partitions",
        EQUAL_LARGE, BY_BYTES, BOTH_MODES),
    Row("produce-partitions", "produce", "Produce to 1,000 partitions, 50 × 1 KB per request",
        SPREAD_WIDE, BY_BYTES, BOTH_MODES),
    Row("produce-connections", "produce", "Produce, 1,000 connections, 1 KB, one in flight each, 16 partitions",
        plus(CROWDED, "--connections 1000 --partitions 16"), BY_REQUESTS, BOTH_MODES),
    Row("produce-synced", "produce", "Produce, both brokers sync, 1 KB, 16 connections, 4 partitions",
        SYNCED, (REQUEST_RATE,)),
    Row("fetch-16k", "fetch", "Fetch, 16 KiB per reply, 4 partitions that were written in 16 KiB batches",
        FETCHED, BY_BYTES, BOTH_MODES),
    Row("fetch-1m", "fetch", "Fetch, 1 MiB per reply, from the same",
        Load("consume --fetch-size 1MiB --connections 4 --partitions 4 --fill 512MiB"), BY_BYTES, BOTH_MODES),
    Row("e2e", "latency", "End to end, 1 KB at 1,000 per second", replace(END_TO_END, times_bare_write=True),
        (Measure("e2e_p50_ms", "p50, ms"), Measure("e2e_p99_ms", "p99, ms"), Measure("e2e_p99_9_ms", "p99.9, ms"),
         Measure("bare_write_p50_ms", "p50, ms", BARE_WRITE)), BOTH_MODES),
    Row("start", "lifecycle", "Start on an empty directory", experiments.start_and_idle,
        (Measure("start_s", "time to first reply, s"),
         Measure("anon_mib", "anonymous memory, MiB", IDLE),
         Measure("idle_percent", "CPU, % of a core", IDLE))),
    Row("restart", "lifecycle", "Restart after `kill -9` with 2 GiB stored", experiments.restart,
        (Measure("restart_s", "time to first acknowledgement, s"),)),

    Row("produce-zstd", "extra", "Produce, 16 KiB batches, zstd",
        plus(BATCHED, "--compression zstd"), (CPU_PER_GIB,)),
    Row("produce-lz4", "extra", "Produce, 16 KiB batches, lz4",
        plus(BATCHED, "--compression lz4"), (CPU_PER_GIB,)),
    Row("produce-synced-threads", "extra", "Produce, both brokers sync, Kafka with an I/O thread per partition",
        replace(SYNCED, kafka_io_threads=4, length=0.7), (REQUEST_RATE,)),
    Row("cold-read", "extra", "A consumer of cold data beside a producer of 1,000 per second",
        TRICKLE.beside_cold_reader,
        (Measure("ack_p99_ms", "producer's p99, ms"), Measure("cold_mb_per_s", "consumer's MB per second"))),

    Row("cross-check", "java", "1,000,000 × 1 KiB on one connection", experiments.cross_check,
        (Measure("cpu_s", "broker CPU under `ProducerPerformance`, s"),
         Measure("bench_cpu_s", "broker CPU under `raudal bench`, s"))),
    Row("keyed", "java", "One keyed Java producer, 8 partitions", experiments.keyed_java_producer,
        (CPU_PER_GIB, Measure("request_bytes", "bytes per request"), Measure("produce_requests", "requests"),
         Measure("cross_shard_messages", "cross-shard messages")), tuple(experiments.KEYED_VARIANTS)),

    Row("tailed", "tailing", "Java clients: 4 keyed producers of 1 KB records, 100 partitions, 3 groups",
        Tailed(partitions=100), BY_BYTES),
    Row("tailed-wide", "tailing", "The same with 1,000 partitions", Tailed(partitions=1000), BY_BYTES),
    Row("steady", "steady", "`raudal bench` with 100 partitions and 3 groups, at 100 MB per second for ten minutes",
        STEADY, (Measure("e2e_p50_ms", "p50, ms"), Measure("e2e_p99_ms", "p99, ms"),
                 Measure("e2e_p99_9_ms", "p99.9, ms"), BYTE_RATE, CPU_PER_GIB)),

    Row("compaction", "compaction", "Compacting 2 GiB with 5 million keys", compaction,
        (Measure("compacted_mb_per_s", "MB of log per second"), Measure("anon_mib", "most anonymous memory, MiB"),
         Measure("quiet_p99_ms", "producer's p99 before, ms"), Measure("usual_p99_ms", "in the median window, ms"),
         Measure("worst_p99_ms", "in the worst window, ms"))),

    Row("commits", "groups", "Offset commits from 16 groups, one in flight each", groups.commits,
        (Measure("commits_per_cpu_s", "commits per broker CPU-second"),
         Measure("requests_per_s", "commits per second")), BOTH_MODES),
    Row("settle", "groups", "200 members share 1,000 partitions", groups.settle,
        (Measure("classic_s", "classic protocol: time to settle, s"),
         Measure("classic_cpu_s", "classic protocol: broker CPU, s"),
         Measure("consumer_s", "consumer protocol: time to settle, s"),
         Measure("consumer_cpu_s", "consumer protocol: broker CPU, s"))),

    Row("transactions", "transactions", "Transactions of 4 × 100 B over 2 partitions, 64 producers",
        transactions.small_transactions,
        (Measure("commits_per_cpu_s", "transactions per broker CPU-second"),
         Measure("requests_per_s", "transactions per second")), BOTH_MODES),

    Row("queue-1", "queues", "A share group of 16 on 4 partitions, one 100 B record per fetch",
        Queue(fetch_records=1, fetch_size="256", stored_records=100_000), BY_RECORDS, BOTH_MODES),
    Row("queue-100", "queues", "A share group of 16 on 4 partitions, 100 × 100 B per fetch",
        Queue(fetch_records=100, fetch_size="16KiB", stored_records=5_000_000), BY_RECORDS, BOTH_MODES),

    Row("tls-produce", "tls", "Produce over TLS, 16 KiB batches of 1 KB records, 8 connections",
        replace(BATCHED, uses_tls=True, equal_bytes=True, most_bytes=host.GIB), (CPU_PER_GIB,)),
    Row("tls-fetch", "tls", "Fetch over TLS, 16 KiB per reply, from the page cache",
        replace(FETCHED, uses_tls=True), (CPU_PER_GIB,)),

    Row("replicated-16k", "replication", "Produce to three copies, 16 KiB batches, 8 connections, 8 partitions",
        Replicated(SPREAD_BATCHED), (Measure("cpu_s_per_gib", "CPU of all brokers, s per GiB"), BYTE_RATE),
        (*BOTH_MODES, UNREPLICATED)),
    Row("replicated-latency", "replication", "Produce, 1 KB at 500 requests per second, 8 connections",
        Replicated(Load("produce --batch-size 0 --connections 8", rate_per_s=500, length=2)),
        (Measure("ack_p50_ms", "p50, ms"), Measure("ack_p99_ms", "p99, ms"),
         Measure("requests_per_s", "acknowledged per second"))),
    Row("failover", "failover", "`kill -9` of the leader", Failover(kills_controller=False), RESUMING),
    Row("failover-controller", "failover", "`kill -9` of a leader that is the controller",
        Failover(kills_controller=True), RESUMING),

    Row("idle-partitions", "scaling", "2,000 idle partitions", experiments.idle_partitions,
        (Measure("partition_kib", "anonymous memory, KiB each"),), (RAUDAL,)),
    Row("scale-partitions", "scaling", "From 1,000 to 10,000 partitions",
        replace(WIDE, warmup=2).with_bench_flags, (CPU_PER_REQUEST,), ("--partitions 1000", "--partitions 10000")),
    Row("scale-connections", "scaling", "From 500 to 5,000 connections",
        CROWDED.with_bench_flags, (CPU_PER_REQUEST,), ("--connections 500", "--connections 5000")),
    Row("scale-stored", "scaling", "From 1 to 10 GiB stored",
        SMALL.with_stored, (CPU_PER_REQUEST,), ("1 GiB", "10 GiB")),

    Row("start-partitions", "lifecycle-scale", "Start with 100,000 written partitions, after a clean stop",
        lifecycle_scale.start_with_many_partitions,
        (Measure("start_cpu_s", "broker CPU, s"), Measure("start_s", "time to first reply, s")), (RAUDAL,)),
    Row("stop-partitions", "lifecycle-scale", "Stop with 10,000 written partitions, on a busy disk",
        lifecycle_scale.stop_on_busy_disk,
        (Measure("first_stop_s", "first stop, s"), Measure("later_stop_s", "a later stop, s")), (RAUDAL,)),
    Row("balancing", "balancing", "8 busy partitions on one of two shards", balancing,
        (Measure("even_s", "time until the load is even, s"), Measure("moves", "moves until then"),
         Measure("later_moves", "moves in the next minute"),
         Measure("later_share_percent", "the less busy shard's CPU in that minute, % of the other's"),
         Measure("client_errors", "errors that reached the clients"),
         Measure("longest_wait_ms", "longest wait for an acknowledgement, ms")), (RAUDAL,)),
    Row("growth-topics", "growth", "From 1,000 to 10,000 topics", growth.change_beside_topics,
        (Measure("create_cpu_ms", "CPU to create a topic, ms"), Measure("alter_cpu_ms", "CPU to alter a topic, ms"),
         Measure("delete_cpu_ms", "CPU to delete a topic, ms")), growth.TOPIC_COUNTS),
    Row("growth-groups", "growth", "From 10,000 to 100,000 groups", growth.delete_beside_groups,
        (Measure("delete_cpu_ms", "CPU to delete a topic, ms"),), growth.GROUP_COUNTS),
    Row("growth-memory", "growth", "Memory after connections, topics or groups have gone", growth.memory_after,
        (Measure("before_mib", "Before, MiB"), Measure("loaded_mib", "With them, MiB"),
         Measure("after_mib", "A minute after they have gone, MiB")), tuple(growth.MEMORY_LOADS)),

    Row("tiering-upload", "tiering", "Produce 100 MB per second to one shard, and upload it", tiering.upload,
        (Measure("mb_per_s", "Produced, MB per second"), Measure("uploaded_mb", "Uploaded, MB"),
         Measure("backlog_mb", "Not yet uploaded at the end, MB"), Measure("ack_p99_ms", "Producer's p99, ms"),
         Measure("cpu_s_per_gib", "Broker CPU, s per GiB")), tiering.UPLOAD_VARIANTS),
    Row("tiering-cold", "tiering", "Read 2 GiB of one partition from the bucket", tiering.cold_read,
        (Measure("mb_per_s", "Consumer, MB per second"), Measure("plain_mb_per_s", "Parallel download, MB per second"),
         Measure("share_percent", "Consumer's share, %")), tuple(tiering.COLD_READS)),
    Row("tiering-segments", "tiering", "From 1,000 to 100,000 remote segments", tiering.many_segments,
        (Measure("start_s", "Start, s"), Measure("first_lookup_ms", "First fetch, ms"),
         Measure("lookup_ms", "Median fetch, ms"), Measure("anon_mib", "Anonymous memory, MiB")),
        tuple(tiering.SEGMENT_COUNTS)),

    Row("sweep-small", "sweep", "100 B requests", replace(SPREAD_SMALL, length=0.6, warmup=0.3).with_serve_flags,
        SWEPT_REQUESTS, SWEEP_GRID),
    Row("sweep-16k", "sweep", "16 KiB batches", replace(SPREAD_BATCHED, length=0.6, warmup=0.3).with_serve_flags,
        (*SWEPT_BYTES, Measure("ack_max_ms", "longest wait, ms")), SWEEP_GRID),
    Row("sweep-e2e", "sweep", "End to end", replace(END_TO_END, length=0.6, warmup=0.3).with_serve_flags,
        (Measure("e2e_p50_ms", "p50, ms"), Measure("e2e_p99_ms", "p99, ms")), SWEEP_GRID),
    # The larger loads keep their whole window, because the journal's size matters only once it has filled.
    Row("journal-partitions", "sweep-journal", "1,000 partitions", SPREAD_WIDE.with_serve_flags,
        SWEPT_BYTES, JOURNAL_GRID),
    Row("journal-16k", "sweep-journal", "16 KiB batches", replace(SPREAD_BATCHED, warmup=0.3).with_serve_flags,
        SWEPT_BYTES, JOURNAL_GRID),
    Row("journal-small", "sweep-journal", "100 B requests",
        replace(SPREAD_SMALL, length=0.6, warmup=0.3).with_serve_flags, SWEPT_REQUESTS, JOURNAL_GRID),
    Row("disk-burst", "sweep-disk", "1 MB batches, flat out", LARGE.with_serve_flags, SWEPT_BYTES, DISK_GRID),
    Row("disk-steady", "sweep-disk", "16 KiB batches at 150 MB per second",
        replace(BATCHED, rate_per_s=150_000, warmup=0.3).with_serve_flags,
        (Measure("ack_p50_ms", "p50, ms"), Measure("ack_p99_ms", "p99, ms")), DISK_GRID),

    Row("io-small", "io", "Produce, 100 B requests", SPREAD_SMALL.with_serve_flags, (CPU_PER_REQUEST,), IO_GRID),
    Row("io-16k", "io", "Produce, 16 KiB batches", EQUAL_BATCHED.with_serve_flags, (CPU_PER_GIB,), IO_GRID),
    Row("io-1m", "io", "Produce, 1 MB batches", EQUAL_LARGE.with_serve_flags, (CPU_PER_GIB,), IO_GRID),
    Row("io-partitions", "io", "Produce to 1,000 partitions", SPREAD_WIDE.with_serve_flags, (CPU_PER_GIB,), IO_GRID),
    Row("io-fetch", "io", "Fetch, 16 KiB per reply", FETCHED.with_serve_flags, (CPU_PER_GIB,), IO_GRID),
    Row("io-e2e", "io", "End to end, 1,000 per second", replace(END_TO_END, length=1).with_serve_flags,
        (Measure("broker_percent", "broker CPU, % of a core"), Measure("e2e_p50_ms", "p50, ms")), IO_GRID),
)
# fmt: on

# The slow and less important groups get one round, unless --rounds asks for more.
DEFAULT_ROUNDS = {"produce": 3, "fetch": 3, "latency": 3, "lifecycle": 3, "extra": 3, "groups": 3}
DEFAULT_ROUNDS |= {"java": 1, "compaction": 1, "scaling": 1, "sweep": 1, "sweep-journal": 1, "sweep-disk": 3}
DEFAULT_ROUNDS |= {"transactions": 3, "tls": 3, "replication": 3, "failover": 2, "tailing": 3, "steady": 1}
DEFAULT_ROUNDS |= {"lifecycle-scale": 1, "growth": 1, "balancing": 1, "tiering": 1, "io": 3, "queues": 3}
# These groups run in this order, because failover kills a Kafka node, and its replacement JVM is not warmed up.
CLUSTER_GROUPS = ("replication", "failover")
# These groups do not use `raudal bench`, so they warm Kafka up with their own loads.
OWN_WARMERS: dict[str, Warmer] = {"groups": groups.commit_for, "transactions": transactions.transact_for}


def warmers(rows: list[Row]) -> list[Warmer]:
    """Returns the loads that warm Kafka up, so that the JVM has compiled the code that `rows` exercise."""
    rows = [row for row in rows if row.group != "tls"]
    loads = [row.experiment for row in rows if isinstance(row.experiment, Load)]
    if any(row.group not in (*OWN_WARMERS, *CLUSTER_GROUPS, "queues") for row in rows):
        loads += [SPREAD_BATCHED, END_TO_END]
    distinct: list[Warmer] = [*{load.flat_out() + load.kafka_flags(): load.warm for load in loads}.values()]
    distinct += [row.experiment.warm for row in rows if isinstance(row.experiment, Tailed | Queue)]
    return distinct + [warmer for group, warmer in OWN_WARMERS.items() if any(row.group == group for row in rows)]


def tls_warmers(rows: list[Row]) -> list[Warmer]:
    return [row.experiment.warm for row in rows if isinstance(row.experiment, Load) and row.experiment.uses_tls]


def cluster_warmers(rows: list[Row]) -> list[Warmer]:
    return [row.experiment.warm for row in rows if isinstance(row.experiment, Replicated)]
