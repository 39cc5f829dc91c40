//! The topic settings that decide how a produced batch is stamped, bounded and compressed.

use raudal::protocol::batch::Compression;
use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn log_append_time_replaces_the_producers_timestamps_in_every_codec() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[("message.timestamp.type", "LogAppendTime")]);
    let before_ms = now_ms();
    for codec in Compression::ALL {
        partition.send_produce(
            newest::<ProduceRequest>(),
            -1,
            &timed_batch(codec, &[5, before_ms + 9 * HOUR_MS]),
        );
        let ProducedPartition {
            base_offset,
            log_append_time_ms,
            ..
        } = partition.receive_produce();
        assert!(
            (before_ms..=now_ms()).contains(&log_append_time_ms),
            "{codec}: {log_append_time_ms}"
        );
        let bytes = partition.fetch(base_offset.0).unwrap();
        assert!(headers(&bytes)[0].has_log_append_time());
        let timestamps: Vec<_> = stored(&bytes).iter().map(|record| record.timestamp_ms).collect();
        assert_eq!(timestamps, [log_append_time_ms; 2]);
    }
    assert_eq!(
        [before_ms, now_ms() + 1].map(|time_ms| partition.list(time_ms).offset.0),
        [0, -1]
    );
}

#[test]
fn a_batch_with_any_timestamp_out_of_bounds_is_refused() {
    let node = Node::start(1, &[]);
    let bounds = [
        ("message.timestamp.before.max.ms", "600000"),
        ("message.timestamp.after.max.ms", "300000"),
    ];
    let mut partition = node.new_partition(&bounds);
    let now_ms = now_ms();
    for codec in [Compression::None, Compression::Lz4] {
        for (minutes, refused) in [(-11, true), (-9, false), (4, false), (6, true)] {
            let outcome = partition.produce(&timed_batch(
                codec,
                &[now_ms, now_ms + minutes * MINUTE_MS, now_ms],
            ));
            assert_eq!(
                outcome.err(),
                refused.then_some(ErrorCode::INVALID_TIMESTAMP),
                "{minutes} minutes"
            );
        }
    }
    assert_eq!(partition.end_offset(), 12);
}

#[test]
fn by_default_a_timestamp_may_be_of_any_age_but_at_most_an_hour_ahead() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let times_ms = [-1, 0, now_ms() + 59 * MINUTE_MS, now_ms() + 61 * MINUTE_MS];
    let outcomes = times_ms.map(|time_ms| partition.produce(&timed_batch(Compression::None, &[time_ms])));
    assert_eq!(outcomes, [Ok(0), Ok(1), Ok(2), Err(ErrorCode::INVALID_TIMESTAMP)]);
}

#[test]
fn a_topics_compression_type_decides_the_codec_that_is_stored() {
    let node = Node::start(1, &[]);
    let named = Compression::ALL[1..]
        .iter()
        .map(|&codec| (codec.name(), Some(codec)));
    for (name, forced) in named.chain([("uncompressed", Some(Compression::None)), ("producer", None)]) {
        let mut partition = node.new_partition(&[("compression.type", name)]);
        for codec in Compression::ALL {
            let sent = keyed_batch(codec, now_ms(), "a=1 b c=3");
            let base = partition.append(&sent);
            let bytes = partition.fetch(base).unwrap();
            assert_eq!(
                headers(&bytes)[0].compression(),
                Ok(forced.unwrap_or(codec)),
                "{codec} to {name}"
            );
            let mut expected = stored(&sent);
            expected.iter_mut().for_each(|record| record.offset += base);
            assert_eq!(stored(&bytes), expected, "{codec} to {name}");
        }
    }
}

#[test]
fn a_batch_that_outgrows_the_size_limit_in_the_topics_codec_is_refused() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[
        ("compression.type", "uncompressed"),
        ("max.message.bytes", "1000"),
    ]);
    let sent = build_batch(Compression::Gzip, [(now_ms(), &[0; 5000][..])]);
    assert_eq!(partition.produce(&sent), Err(ErrorCode::MESSAGE_TOO_LARGE));
}

#[test]
fn a_retry_is_told_the_append_time_of_the_batch_that_was_stored() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[("message.timestamp.type", "LogAppendTime")]);
    let sent = sequenced_batch(partition.connection.new_producer(), 0, 0);
    partition.append(&sent);
    let stored_ms = headers(&partition.read_all())[0].max_timestamp_ms;
    wait_for("the clock to move", || (now_ms() > stored_ms + 20).then_some(()));
    partition.send_produce(newest::<ProduceRequest>(), -1, &sent);
    let reply = partition.receive_produce();
    assert_eq!((reply.base_offset.0, reply.log_append_time_ms), (0, stored_ms));
}

#[test]
fn a_refusal_names_each_record_that_is_at_fault_up_to_a_bound() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let late_ms = now_ms() + 7_200_000;
    let mut rejected_indexes = |compression, timestamps_ms: &[i64]| {
        partition.send_produce(12, 1, &timed_batch(compression, timestamps_ms));
        let refusal = partition.receive_produce();
        assert_eq!(refusal.error_code.0, ErrorCode::INVALID_TIMESTAMP);
        refusal
            .record_errors
            .iter()
            .map(|error| error.batch_index)
            .collect::<Vec<_>>()
    };
    for compression in Compression::ALL {
        assert_eq!(
            rejected_indexes(compression, &[now_ms(), late_ms, now_ms(), late_ms]),
            [1, 3]
        );
    }
    assert_eq!(
        rejected_indexes(Compression::Zstd, &[late_ms; 20_000]).len(),
        10_000
    );
}
