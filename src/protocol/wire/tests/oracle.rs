//! Compares the codec with the `kafka-protocol` crate, called the oracle here. Both must produce the same bytes, and
//! the same value in each field.

use std::fmt::Debug;

use bytes::Bytes;
use kafka_protocol::messages as theirs;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Message};
use serde_json::Value;

use super::*;

const SEEDS: u64 = 24;

/// The fields that only the oracle has: tags that we skip, InitProducerId 6, which is unstable, ShareFetch 0,
/// which Kafka removed, and the versions of AddPartitionsToTxn that only brokers send.
const SKIPPED_FIELDS: &[&str] = &[
    "transactions",
    "results_by_transaction",
    "error_code",
    "unknown_tagged_fields",
    "cluster_id",
    "replica_state",
    "replica_directory_id",
    "high_watermark",
    "snapshot_id",
    "zk_migration_ready",
    "enable_2_pc",
    "keep_prepared_txn",
    "ongoing_txn_producer_id",
    "ongoing_txn_producer_epoch",
    "partition_max_bytes",
];

/// Fields of versions that are newer than the oracle: of ApiVersions, DescribeLogDirs, DeleteGroups,
/// OffsetCommit, OffsetFetch, ShareFetch, ShareAcknowledge and DescribeShareGroupOffsets. OffsetDelete shares a
/// structure with OffsetCommit.
const NEWER_FIELDS: &[&str] = &[
    "share_acquire_mode",
    "is_renew_ack",
    "acquisition_lock_timeout_ms",
    "lag",
    "cluster_id",
    "node_id",
    "is_cordoned",
    "error_message",
    "topic_id",
];

/// Raudal's own tagged fields in Kafka's messages, which the oracle keeps as unknown tags.
const OWN_FIELDS: &[&str] = &[
    "kept_voter_count",
    "next_voters",
    "rebalances_leaders",
    "down_controllers",
    "is_forced",
    "cordon",
    "has_applied_cordon",
    "cpu_percent",
    "in_flight",
    "waiting_dead_letters",
    "redeliveries",
    "dead_letters",
    "resume_at",
    "wants_traffic",
    "written_bytes_per_second",
    "fetched_bytes_per_second",
    "remote_bytes",
    "unuploaded_bytes",
    "upload_overdue_ms",
    "upload_failure",
];

fn assert_same_fields(ours: &Value, theirs: &Value, path: &str) {
    match (ours, theirs) {
        (Value::Object(ours), Value::Object(theirs)) => {
            for (name, value) in ours {
                match theirs.get(name) {
                    Some(other) => assert_same_fields(value, other, &format!("{path}.{name}")),
                    None if OWN_FIELDS.contains(&name.as_str()) => {}
                    None => assert!(
                        NEWER_FIELDS.contains(&name.as_str()),
                        "the oracle has no {path}.{name}"
                    ),
                }
            }
            for name in theirs.keys().filter(|name| !ours.contains_key(*name)) {
                assert!(
                    SKIPPED_FIELDS.contains(&name.as_str()),
                    "we have no {path}.{name}"
                );
            }
        }
        (Value::Array(ours), Value::Array(theirs)) if ours.len() == theirs.len() => {
            ours.iter()
                .zip(theirs)
                .for_each(|(ours, theirs)| assert_same_fields(ours, theirs, path));
        }
        // A field that the version lacks is null in our message and empty in the oracle's. If the version did have the
        // field, the comparison of the bytes would catch the difference.
        (Value::Null, Value::String(text)) if text.is_empty() => {}
        (Value::Null, Value::Array(list)) if list.is_empty() => {}
        _ => assert_eq!(ours, theirs, "{path}"),
    }
}

/// Has the oracle decode one of our frames, and checks the fields that it reads and the bytes that it encodes from
/// them.
fn through_oracle<H, M>(sampled: &Sampled, version: i16, case: &str) -> (H, M)
where
    H: Decodable + Encodable,
    M: Decodable + Encodable + HeaderVersion + Debug,
{
    let mut bytes = Bytes::copy_from_slice(&sampled.frame);
    let header = H::decode(&mut bytes, M::header_version(version)).expect(case);
    let message = M::decode(&mut bytes, version).expect(case);
    assert!(bytes.is_empty(), "{case}: bytes are left over");
    assert_same_fields(&sampled.fields, &debug_tree::parse(&format!("{message:?}")), case);
    assert_eq!(oracle_frame(&header, &message, version), sampled.frame, "{case}");
    (header, message)
}

fn oracle_frame<M: Encodable + HeaderVersion>(header: &impl Encodable, message: &M, version: i16) -> Vec<u8> {
    let mut frame = Vec::new();
    header.encode(&mut frame, M::header_version(version)).unwrap();
    message.encode(&mut frame, version).unwrap();
    frame
}

/// Returns each seed for each version that both sides know, with a name for failure messages.
fn cases<R: Request, M: Message>() -> impl Iterator<Item = (i16, u64, String)> {
    assert!(
        R::VERSIONS.contains(&M::VERSIONS.min),
        "{} lacks its oldest version",
        R::NAME
    );
    R::VERSIONS
        .filter(|version| (M::VERSIONS.min..=M::VERSIONS.max).contains(version))
        .flat_map(|version| {
            (0..SEEDS).map(move |seed| (version, seed, format!("{} v{version} seed {seed}", R::NAME)))
        })
}

/// Adds a tag that our codec does not know to each of the oracle's headers and messages that it is given.
macro_rules! add_unknown_tags {
    // These two APIs have no flexible version, and so no tags.
    (SaslHandshakeRequest: $($value:expr),*) => {$(let _ = &mut $value;)*};
    (OffsetDeleteRequest: $($value:expr),*) => {$(let _ = &mut $value;)*};
    ($request:ident: $($value:expr),*) => {$(
        $value.unknown_tagged_fields.insert(300, Bytes::from_static(b"from a later version"));
    )*};
}

#[test]
fn requests_agree_with_the_oracle_in_both_directions() {
    macro_rules! check {
        ($request:ident, $response:ident) => {
            assert_eq!($request::KEY, <theirs::$request as kafka_protocol::protocol::Request>::KEY);
            for (version, seed, case) in cases::<$request, theirs::$request>() {
                let sampled = Sampled::request::<$request>(seed, version);
                let (mut header, mut message): (theirs::RequestHeader, theirs::$request) =
                    through_oracle(&sampled, version, &case);
                assert_eq!(header.client_id.as_deref(), Some(CLIENT_ID));
                let expected =
                    RequestHeader { api_key: $request::KEY, version, correlation_id: CORRELATION_ID };
                assert_eq!(
                    (header.request_api_key, header.request_api_version, header.correlation_id),
                    (expected.api_key, version, CORRELATION_ID)
                );

                if seed % 2 == 1 {
                    header.client_id = None;
                    add_unknown_tags!($request: header, message);
                }
                let frame = oracle_frame(&header, &message, version);
                assert_eq!(RequestHeader::decode(&frame), Ok(expected));
                let mut request = $request::default();
                decode_request(&frame, &mut request).expect(&case);
                assert_eq!(request.fields(&frame), sampled.fields, "{case}");
            }
        };
    }
    for_each_api!(check);
}

#[test]
fn responses_agree_with_the_oracle_in_both_directions() {
    macro_rules! check {
        ($request:ident, $response:ident) => {
            for (version, seed, case) in cases::<$request, theirs::$request>() {
                let sampled = Sampled::response::<$request>(seed, version);
                let (mut header, mut message): (theirs::ResponseHeader, theirs::$response) =
                    through_oracle(&sampled, version, &case);
                assert_eq!(header.correlation_id, CORRELATION_ID);

                if seed % 2 == 1 {
                    add_unknown_tags!($request: header, message);
                }
                let frame = oracle_frame(&header, &message, version);
                let mut response = <$request as Request>::Response::default();
                assert_eq!(decode_response::<$request>(&frame, version, &mut response), Ok(CORRELATION_ID));
                assert_eq!(response.fields(&frame), sampled.fields, "{case}");
            }
        };
    }
    for_each_api!(check);
}

#[test]
fn a_replicas_tags_inside_a_fetch_are_skipped() {
    use theirs::fetch_request::{FetchPartition as Partition, FetchTopic as Topic};
    let partitions = [1, 2].map(|index| Partition::default().with_partition(index).with_high_watermark(7));
    let message = theirs::FetchRequest::default()
        .with_topics(vec![Topic::default().with_partitions(partitions.into())])
        .with_rack_id("rack".into());
    let frame = oracle_frame(
        &theirs::RequestHeader::default().with_request_api_version(18),
        &message,
        18,
    );
    let mut request = FetchRequest::default();
    decode_request(&frame, &mut request).unwrap();
    assert_eq!(request.topics[0].partitions[1].partition, 2);
    assert_eq!(request.rack_id, "rack");
}

#[test]
fn a_null_record_set_decodes_as_an_empty_one() {
    use theirs::produce_request::{PartitionProduceData as Partition, TopicProduceData as Topic};
    let topic = Topic::default().with_partition_data(vec![Partition::default().with_records(None)]);
    let message = theirs::ProduceRequest::default().with_topic_data(vec![topic]);
    for version in [3, 9] {
        let header = theirs::RequestHeader::default().with_request_api_version(version);
        let frame = oracle_frame(&header, &message, version);
        let mut request = ProduceRequest::default();
        decode_request(&frame, &mut request).unwrap();
        assert_eq!(
            request.topic_data[0].partition_data[0].records.in_frame(&frame),
            b""
        );
    }
}
