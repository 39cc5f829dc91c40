//! Benchmarks each step of a produce and a fetch separately. Run them with `cargo bench`.

use std::hint::black_box;
use std::rc::Rc;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use raudal::broker::replicas::SoleReplica;
use raudal::config::{AppendIo, Fsync, NodeConfig, Overrides, TopicSettings};
use raudal::protocol::batch::{
    BatchBuilder, Compression, Decompressor, Header, check_header_and_checksum, check_records,
};
use raudal::protocol::ids::{LeaderEpoch, Offset, PartitionIndex, Uuid};
use raudal::protocol::wire::*;
use raudal::runtime::linux::{self, Linux};
use raudal::storage::journal::LogId;
use raudal::storage::log::{Log, Storage};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Returns a batch of `count` records of letters, which compress to about two thirds of their size.
fn batch(count: usize, record_bytes: usize, codec: Compression) -> (Header, Vec<u8>) {
    let mut builder = BatchBuilder::default();
    let mut random = fastrand::Rng::with_seed(1);
    let mut bytes = Vec::new();
    for _ in 0..count {
        let value: Vec<_> = std::iter::repeat_with(|| random.u8(b'a'..=b'z'))
            .take(record_bytes)
            .collect();
        builder.push(0, None, Some(&value), &[]);
    }
    (builder.finish(codec, None, &mut bytes).unwrap(), bytes)
}

fn codec(criterion: &mut Criterion) {
    let version = *ProduceRequest::VERSIONS.end();
    for partitions in [1, 50] {
        let topic = ProduceTopic {
            partition_data: vec![Default::default(); partitions],
            ..Default::default()
        };
        let mut request = ProduceRequest {
            topic_data: vec![topic],
            ..Default::default()
        };
        let mut frame = Vec::new();
        let mut marks = Vec::new();
        encode_request(&request, version, 1, "bench", &mut frame, &mut marks);
        let header = RequestHeader::decode(&frame[4..]).unwrap();
        criterion.bench_function(
            &format!("codec/decode produce/{partitions} partitions"),
            |bencher| {
                bencher.iter(|| header.decode_body(black_box(&frame[4..]), &mut request).unwrap());
            },
        );

        let topic = ProducedTopic {
            partition_responses: vec![Default::default(); partitions],
            ..Default::default()
        };
        let response = ProduceResponse {
            responses: vec![topic],
            ..Default::default()
        };
        criterion.bench_function(
            &format!("codec/encode its reply/{partitions} partitions"),
            |bencher| {
                bencher.iter(|| {
                    frame.clear();
                    marks.clear();
                    encode_response::<ProduceRequest>(black_box(&response), header, &mut frame, &mut marks);
                });
            },
        );
    }
}

fn validation(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("validation");
    let mut inflater = Decompressor::new(4 << 20);
    let plain = [(1, 100), (150, 100), (1000, 1000)].map(|(count, bytes)| (count, bytes, Compression::None));
    for (count, record_bytes, codec) in plain
        .into_iter()
        .chain(Compression::ALL.map(|codec| (16, 1000, codec)))
    {
        let (_, bytes) = batch(count, record_bytes, codec);
        group.throughput(Throughput::Bytes((count * record_bytes) as u64));
        group.bench_function(format!("{codec}/{count} x {record_bytes} B"), |bencher| {
            bencher.iter(|| {
                let header = check_header_and_checksum(black_box(&bytes)).unwrap();
                check_records(
                    header,
                    &bytes,
                    inflater.records(&header, &bytes).unwrap(),
                    &Default::default(),
                )
                .unwrap()
            });
        });
    }
}

/// Runs `measure` on a new log, on a shard of its own.
fn with_log(
    append_io: AppendIo,
    measure: impl AsyncFnOnce(Rc<Log<Linux>>) -> Duration + Send + 'static,
) -> Duration {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = dir.path().join("bench-0");
    let shard = async move || {
        let config = NodeConfig {
            fsync: Fsync::Never,
            append_io,
            open_files_per_shard: 64,
            ..Default::default()
        };
        let settings = TopicSettings::new(&config.settings, &Overrides::new());
        let log = Log::open(
            &Storage::new(&config, None),
            path,
            LogId::first(Uuid([1; 16]), PartitionIndex(0)),
            settings,
        )
        .await
        .unwrap();
        SoleReplica::lead(&log, LeaderEpoch(0));
        let took = measure(log.clone()).await;
        log.abandon().await;
        took
    };
    std::thread::spawn(move || linux::run(shard).unwrap())
        .join()
        .unwrap()
}

/// Appends `batch` `count` times, each as a producer with one request in flight would.
async fn append_each(log: &Rc<Log<Linux>>, (header, bytes): &(Header, Vec<u8>), count: u64) {
    for _ in 0..count {
        log.append(*header, &bytes[Header::LEN..]).unwrap();
        log.changed()
            .until(|| log.high_watermark() == log.end_offset() || !log.is_online())
            .await;
    }
}

fn append(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("append");
    group
        .sample_size(10)
        .measurement_time(Duration::from_secs(2))
        .warm_up_time(Duration::from_millis(200));
    for append_io in [AppendIo::Inline, AppendIo::Ring] {
        for count in [1, 16, 1000] {
            group.throughput(Throughput::Bytes(count as u64 * 1000));
            group.bench_function(format!("{append_io:?}/{count} KB"), |bencher| {
                bencher.iter_custom(|iterations| {
                    with_log(append_io, async move |log| {
                        let batch = batch(count, 1000, Compression::None);
                        let start = Instant::now();
                        append_each(&log, &batch, iterations).await;
                        start.elapsed()
                    })
                });
            });
        }
    }
}

fn index_lookup(criterion: &mut Criterion) {
    const BATCHES: i64 = 100_000;
    let mut group = criterion.benchmark_group("index lookup in 100 MB");
    group.sample_size(10).warm_up_time(Duration::from_millis(200));
    for (name, stride) in [("in sequence", 1), ("at random", 61_803)] {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|iterations| {
                with_log(AppendIo::Inline, async move |log| {
                    append_each(&log, &batch(1, 1000, Compression::None), BATCHES as u64).await;
                    let start = Instant::now();
                    for step in 0..iterations as i64 {
                        let found = log.read(Offset(step * stride % BATCHES), 1, true).await.unwrap();
                        assert!(found.slice.is_some());
                    }
                    start.elapsed()
                })
            });
        });
    }
}

criterion_group!(benches, codec, validation, append, index_lookup);
criterion_main!(benches);
