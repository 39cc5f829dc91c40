//! In steady state, a shard allocates nothing for a produce or a fetch. What it allocates for a metadata change does not
//! depend on how much metadata there is.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use raudal::config::{Address, Fsync, NodeConfig};
use raudal::protocol::batch::{BatchBuilder, Compression, ProducerSequence};
use raudal::protocol::ids::{Offset, ProducerId};
use raudal::protocol::wire::*;
use raudal::runtime::linux::{self, Linux};

static SHARD_ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static SHARD_ALLOCATED_BYTES: AtomicUsize = AtomicUsize::new(0);
/// Keeps the shards of two tests from adding to the counts at the same time.
static ONE_SHARD_AT_A_TIME: Mutex<()> = Mutex::new(());

thread_local! {
    static IS_SHARD: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if IS_SHARD.get() {
            SHARD_ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
            SHARD_ALLOCATED_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        }
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`, which is the same for `System`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this pointer from `System`, with the same layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Sends a request in its latest version, with `records` as its record set if it has one.
fn send<R: Request>(stream: &mut TcpStream, request: &R, records: &[u8]) {
    let mut frame = Vec::new();
    let mut marks = Vec::new();
    encode_request(request, *R::VERSIONS.end(), 0, "test", &mut frame, &mut marks);
    let (before, after) = frame.split_at(marks.first().copied().unwrap_or(0));
    stream.write_all(&[before, records, after].concat()).unwrap();
}

fn receive<R: Request>(stream: &mut TcpStream) -> R::Response {
    let mut size = [0; 4];
    let mut response = R::Response::default();
    stream.read_exact(&mut size).unwrap();
    let mut frame = vec![0; u32::from_be_bytes(size) as usize];
    stream.read_exact(&mut frame).unwrap();
    decode_response::<R>(&frame, *R::VERSIONS.end(), &mut response).unwrap();
    response
}

/// Runs a shard in this process, and gives `test` two connections to it.
fn with_shard(fsync: Fsync, test: impl FnOnce([TcpStream; 2])) {
    let _turn = ONE_SHARD_AT_A_TIME.lock();
    let dir = tempfile::tempdir().unwrap();
    let mut config = NodeConfig {
        data_dir: dir.path().to_owned(),
        fsync,
        open_files_per_shard: 64,
        ..Default::default()
    };
    // Checkpoints run on a timer and allocate, so on a slow machine they would add to the count.
    config.settings.sync_interval_ms = 3_600_000;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let streams = [(); 2].map(|()| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    for stream in &streams {
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    }
    let (mut launchers, stopper) =
        raudal::broker::node::prepare_shards::<Linux>(config, vec![Address::default()]);
    let shard = std::thread::spawn(move || {
        IS_SHARD.set(true);
        linux::run(async move || {
            launchers
                .remove(0)
                .run(vec![linux::TcpListener::new(listener).unwrap()], None, || ())
                .await
        })
    });
    test(streams);
    drop(stopper);
    shard.join().unwrap().unwrap().unwrap();
}

#[test]
fn a_produce_and_the_long_poll_that_it_wakes_allocate_nothing() {
    for fsync in [Fsync::Always, Fsync::Never] {
        with_shard(fsync, |streams| count_allocations(fsync, streams));
    }
}

fn count_allocations(fsync: Fsync, [mut producer, mut consumer]: [TcpStream; 2]) {
    const ROUNDS: i32 = 6000;
    let topics = Some(vec![MetadataRequestTopic {
        name: Some("topic".to_owned()),
        ..Default::default()
    }]);
    send(
        &mut producer,
        &MetadataRequest {
            topics,
            ..Default::default()
        },
        &[],
    );
    let topic_id = receive::<MetadataRequest>(&mut producer).topics[0].topic_id;
    let mut round = |index: i32| {
        let wanted = FetchPartition {
            fetch_offset: Offset(index.into()),
            partition_max_bytes: 1 << 20,
            ..Default::default()
        };
        let topics = vec![FetchTopic {
            topic_id,
            partitions: vec![wanted],
            ..Default::default()
        }];
        send(
            &mut consumer,
            &FetchRequest {
                topics,
                min_bytes: 1,
                max_wait_ms: 60_000,
                ..Default::default()
            },
            &[],
        );

        let mut builder = BatchBuilder::default();
        let mut batch = Vec::new();
        builder.push(0, None, Some(&[0; 100]), &[]);
        builder
            .finish(
                Compression::None,
                Some(ProducerSequence::new(ProducerId(1), 0, index)),
                &mut batch,
            )
            .unwrap();
        let partition_data = vec![ProducePartition {
            index: 0,
            records: Records::hole(batch.len()),
        }];
        let topic_data = vec![ProduceTopic {
            topic_id,
            partition_data,
            ..Default::default()
        }];
        send(
            &mut producer,
            &ProduceRequest {
                acks: -1,
                topic_data,
                ..Default::default()
            },
            &batch,
        );

        let produced = receive::<ProduceRequest>(&mut producer);
        assert_eq!(
            produced.responses[0].partition_responses[0].base_offset,
            Offset(index.into())
        );
        assert_eq!(
            receive::<FetchRequest>(&mut consumer).responses[0].partitions[0]
                .records
                .len,
            batch.len()
        );
    };
    (0..ROUNDS).for_each(&mut round);
    let warm = SHARD_ALLOCATIONS.load(Ordering::Relaxed);
    (ROUNDS..2 * ROUNDS).for_each(&mut round);
    let steady = SHARD_ALLOCATIONS.load(Ordering::Relaxed) - warm;
    // A few allocations remain: for the growing index, the journal's next files, and a write to the segment each
    // second. A single allocation on the request path would add one for every round, and so fail this check.
    assert!(
        warm > 0 && steady < ROUNDS as usize,
        "{steady} allocations in {ROUNDS} rounds with {fsync:?}"
    );
}

fn call<R: Request>(stream: &mut TcpStream, request: &R) -> R::Response {
    send(stream, request, &[]);
    receive::<R>(stream)
}

fn create_topics(stream: &mut TcpStream, names: impl IntoIterator<Item = String>, num_partitions: i32) {
    let topics = names.into_iter().map(|name| NewTopic {
        name,
        num_partitions,
        replication_factor: 1,
        ..Default::default()
    });
    let request = CreateTopicsRequest {
        topics: topics.collect(),
        ..Default::default()
    };
    let created = call(stream, &request).topics;
    assert!(created.iter().all(|topic| topic.error_code == ErrorCode::NONE));
}

/// Returns the bytes that the shard allocates for one `change`. This is the median of several calls, because a few of
/// them also pay for a table that grows or for a snapshot.
fn median_bytes(mut change: impl FnMut()) -> usize {
    let mut counts = [(); 11].map(|()| {
        let before = SHARD_ALLOCATED_BYTES.load(Ordering::Relaxed);
        change();
        SHARD_ALLOCATED_BYTES.load(Ordering::Relaxed) - before
    });
    counts.sort();
    counts[counts.len() / 2]
}

#[test]
fn creating_and_deleting_a_topic_allocates_no_more_beside_ten_times_the_topics() {
    with_shard(Fsync::Never, |[mut stream, _]| {
        let [few, many] = [0..100, 100..1000].map(|numbers| {
            create_topics(&mut stream, numbers.map(|number| format!("topic.{number}")), 1);
            median_bytes(|| {
                create_topics(&mut stream, ["topic.50.new".to_owned()], 1);
                let topics = vec![TopicToDelete {
                    name: Some("topic.50.new".to_owned()),
                    ..Default::default()
                }];
                let request = DeleteTopicsRequest {
                    topics,
                    ..Default::default()
                };
                assert_eq!(
                    call(&mut stream, &request).responses[0].error_code,
                    ErrorCode::NONE
                );
            })
        });
        assert!(many < few + few / 4, "{few} bytes, and then {many}");
    });
}
