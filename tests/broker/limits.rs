//! Clients that hold on to connections and memory must not starve a well-behaved client.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicBool, Ordering};

use raudal::protocol::batch::{Compression, Header};
use raudal::protocol::wire::*;
use rustix::net::{AddressFamily, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

const MEMORY_CAP_BYTES: usize = 512 * MIB;

/// Opens a socket with small buffers, from an address in 127.0.0.0/8.
fn narrow(from: [u8; 4], port: u16) -> TcpStream {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    sockopt::set_socket_recv_buffer_size(&socket, 4096).unwrap();
    rustix::net::bind(&socket, &SocketAddr::from((from, 0))).unwrap();
    rustix::net::connect(&socket, &SocketAddr::from(([127, 0, 0, 1], port))).unwrap();
    socket.into()
}

/// Announces a request of `declared_bytes`, sends as much of `sent_bytes` as the socket accepts, and then stalls.
fn stall(port: u16, declared_bytes: usize, sent_bytes: usize) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.write_all(&(declared_bytes as u32).to_be_bytes()).unwrap();
    stream.set_nonblocking(true).unwrap();
    let _ = stream.write_all(&vec![0; sent_bytes]);
    stream
}

/// Returns a request of half a megabyte, whose response is as large.
fn long_names() -> MetadataRequest {
    let names = (0..5000).map(|count| MetadataRequestTopic {
        name: Some(format!("{count:0>100}")),
        ..Default::default()
    });
    MetadataRequest {
        topics: Some(names.collect()),
        allow_auto_topic_creation: false,
        ..Default::default()
    }
}

/// Returns a batch of a few kilobytes that decompresses to 4 GiB.
fn bomb() -> Vec<u8> {
    let mut frame = Vec::new();
    Compression::Zstd
        .compress(&vec![0; 16 * MIB], &mut frame)
        .unwrap();
    altered(
        &timed_batch(Compression::Zstd, &[now_ms()]),
        |_: &mut Header, body| *body = frame.repeat(256),
    )
}

#[test]
fn a_normal_client_goes_on_working_among_hostile_ones_in_512_mib() {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files,
            maximum: files,
        },
    )
    .unwrap();
    let node = Node::start_command(|dir| {
        let mut command = serve(
            dir,
            2,
            &[
                "--max-connections",
                "12000",
                "--set",
                "socket.send.buffer.bytes=64KiB",
            ],
        );
        let cap = Some(MEMORY_CAP_BYTES as u64);
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe {
            command.pre_exec(move || {
                Ok(setrlimit(
                    Resource::Data,
                    Rlimit {
                        current: cap,
                        maximum: cap,
                    },
                )?)
            })
        };
        command
    });
    let port_of = |count: usize| node.brokers[count % 2].1;
    let topic = node.topic(2, &[]);
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let normal = scope.spawn(|| {
            let mut partitions = [0, 1].map(|index| node.partition(&topic, index));
            let mut rounds = 0;
            while rounds < 10 || rounds < 5000 && !is_over.load(Ordering::Relaxed) {
                let partition = &mut partitions[rounds % 2];
                let sent = bulky_batch([100, 100, 300_000][rounds % 3]);
                let offset = partition.append(&sent);
                assert_eq!(values(&partition.fetch(offset).unwrap()), values(&sent));
                std::thread::sleep(std::time::Duration::from_millis(10));
                rounds += 1;
            }
        });
        let from = |count: usize| [127, 0, 2, (count % 200) as u8 + 1];
        let idle: Vec<_> = (0..10_000)
            .map(|count| narrow(from(count), port_of(count)))
            .collect();
        let stalled: Vec<_> = (0..1000)
            .map(|count| stall(port_of(count), 100 * MIB, [0, 0, MIB, MIB][count % 4]))
            .collect();
        let wide = frame(&long_names(), 4, 1, &[]);
        let deep = frame(&topic.fetch_request([(0, 0), (1, 0)]), 12, 1, &[]).repeat(200);
        let not_reading = (0..200).map(|count| {
            let mut stream = narrow(from(count), port_of(count));
            stream
                .write_all(if count % 4 < 2 { &wide } else { &deep })
                .unwrap();
            stream
        });
        let not_reading: Vec<_> = not_reading.collect();
        for index in [0, 1, 0, 1] {
            assert_eq!(
                node.partition(&topic, index).produce(&bomb()),
                Err(ErrorCode::MESSAGE_TOO_LARGE)
            );
        }
        node.wait_for_log("too slow");
        is_over.store(true, Ordering::Relaxed);
        normal.join().unwrap();
        Connection::over(idle[9_999].try_clone().unwrap()).assert_serves();
        drop((stalled, not_reading));
    });
    let peak_bytes = node.process.memory_bytes("VmHWM");
    assert!(peak_bytes < MEMORY_CAP_BYTES, "{peak_bytes}");
}

#[test]
fn a_stalled_request_keeps_its_memory_only_until_another_needs_it() {
    let node = Node::start(
        1,
        &[
            "--set",
            "raudal.request.memory.bytes=4MiB",
            "--max-message-bytes",
            "8MiB",
        ],
    );
    let mut partition = node.new_partition(&[]);
    let mut stalled = Connection::over(stall(node.brokers[0].1, 4 * MIB, 40_000));
    stalled.stream.set_nonblocking(false).unwrap();
    partition.append(&batch(&["small"]));
    stalled.assert_no_reply_yet();
    assert_eq!(partition.produce(&bulky_batch(6 * MIB)), Ok(1));
    stalled.assert_closed("a stalled request");
    node.wait_for_log("too slow");
}

#[test]
fn producers_past_the_memory_for_requests_wait_their_turn_and_lose_nothing() {
    let node = Node::start(1, &["--set", "raudal.request.memory.bytes=1MiB"]);
    let topic = node.topic(1, &[]);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let mut partition = node.partition(&topic, 0);
                let sent = bulky_batch(700_000);
                (0..5).for_each(|_| partition.send_produce(12, 1, &sent));
                (0..5).for_each(|_| assert_eq!(partition.receive_produce().error_code.0, ErrorCode::NONE));
            });
        }
    });
    assert_eq!(node.partition(&topic, 0).end_offset(), 40);
}

#[test]
fn large_replies_that_nobody_reads_are_dropped_and_free_memory_for_a_reader() {
    let node = Node::start(
        1,
        &[
            "--set=raudal.reply.memory.bytes=64KiB",
            "--set=raudal.handling.memory.bytes=64KiB",
            "--set=socket.send.buffer.bytes=4096",
        ],
    );
    let request = long_names();
    let ask = || {
        let mut connection = Connection::over(narrow([127, 0, 0, 1], node.brokers[0].1));
        connection.send(4, &request, &[]);
        connection.stream.peek(&mut [0]).unwrap();
        connection
    };
    // Neither client reads its response. The first uses up the memory for responses, and the second holds the memory
    // that its request was charged.
    let not_reading = [ask(), ask()];
    wait_for("both to be dropped", || {
        (node.process.stderr().matches("too slow").count() == 2).then_some(())
    });
    for mut connection in not_reading {
        let read = connection
            .read_to_end(&mut Vec::new())
            .map_err(|error| error.kind());
        assert!(
            matches!(read, Ok(..500_000) | Err(ErrorKind::ConnectionReset)),
            "{read:?}"
        );
    }
    assert_eq!(ask().receive::<MetadataRequest>().topics.len(), 5000);
}

#[test]
fn one_address_gets_only_its_share_of_connections() {
    let node = Node::start(2, &["--set", "max.connections.per.ip=2"]);
    let open = |host, shard: usize| Connection::over(narrow([127, 0, 2, host], node.brokers[shard].1));
    let mut own = [open(1, 0), open(1, 1)];
    own.iter_mut().for_each(Connection::assert_serves);
    open(1, 0).assert_closed("one too many");
    node.wait_for_log("max.connections.per.ip");
    open(2, 0).assert_serves();
    drop(own);
    wait_for("the address to be let in again", || {
        let mut connection = open(1, 1);
        let _ = connection.write_all(&frame(&ApiVersionsRequest::default(), 0, 1, &[]));
        connection.read_exact(&mut [0]).ok()
    });
}
