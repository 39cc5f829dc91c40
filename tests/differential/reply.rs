//! Reduces a reply to what two brokers must agree on, and lists where two replies differ.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use raudal::protocol::batch::{Decompressor, RecordIter, batches};
use raudal::protocol::ids::Uuid;
use serde_json::{Map, Value, json};

use crate::debug_tree;
use crate::support::MIB;

/// The fields that are not compared: messages, addresses, times, counters that a client only sends back, and
/// Raudal's own tagged fields.
const NOT_COMPARED: &str = "error_message acknowledge_error_message batch_index_error_message \
    documentation throttle_time_ms \
    host port rack cluster_id client_host nodes node_endpoints log_dir total_bytes usable_bytes replica_directory_id \
    last_fetch_timestamp last_caught_up_timestamp log_end_offset finalized_features_epoch \
    session_id heartbeat_interval_ms group_epoch assignment_epoch \
    kept_voter_count rebalances_leaders in_flight waiting_dead_letters redeliveries dead_letters";
/// The fields that say which part of a request an error is about.
const SUBJECTS: &str = "name topic topic_name resource_name group_id key user transactional_id \
    index partition partition_index partition_id";
/// The fields whose values each broker generates. They are compared by the order in which they first appear.
const MADE_UP: &str = "topic_id producer_id member_id leader";

pub struct Context {
    /// The prefix of every name in the episode.
    pub prefix: String,
    /// A time after the timestamps of all produced records, so any later time comes from the broker's clock.
    pub start_ms: i64,
    pub aliases: BTreeMap<String, String>,
}

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|listed| listed == word)
}

fn is_error(field: &str, value: &Value) -> bool {
    field.ends_with("error_code") && value != "NONE"
}

pub fn has_error(reply: &Value) -> bool {
    match reply {
        Value::Object(fields) => fields
            .iter()
            .any(|(field, value)| is_error(field, value) || has_error(value)),
        Value::Array(items) => items.iter().any(has_error),
        other => other == "closed",
    }
}

/// Returns the parts of a response that both brokers must agree on. `debug` is its `Debug` form, and `frame` holds its
/// records.
pub fn comparable(debug: &str, frame: &[u8], context: &mut Context) -> Value {
    context.reduce(
        "",
        debug_tree::parse(
            &debug
                .replace("error code ", "CODE_")
                .replace("<secret>", "secret")
                // Only Kafka has this topic, and only once some episode has used a share group.
                .replace(
                    r#"Cursor { topic_name: "__share_group_state""#,
                    r#"Cursor { topic_name: "__transaction_state""#,
                ),
        ),
        frame,
    )
}

impl Context {
    fn reduce(&mut self, field: &str, value: Value, frame: &[u8]) -> Value {
        match value {
            range if field == "records" => self.records(bytes_of(&range, frame)),
            Value::Object(mut fields) => {
                drop_later_aborts(&mut fields, frame);
                simplify_share_response(&mut fields);
                let has_failed = fields.iter().any(|(field, value)| is_error(field, value));
                let is_quorum = fields.contains_key("current_voters");
                let is_kept = |field: &str| match has_failed {
                    false if is_quorum && is_among("high_watermark leader_epoch", field) => false,
                    true => field.ends_with("error_code") || is_among(SUBJECTS, field),
                    false => !is_among(NOT_COMPARED, field),
                };
                let kept = fields.into_iter().filter(|(field, _)| is_kept(field));
                kept.map(|(field, value)| (field.clone(), self.reduce(&field, value, frame)))
                    .collect::<Map<_, _>>()
                    .into()
            }
            Value::Array(mut items) => {
                items.retain(|item| !self.is_of_another_episode(item));
                let mut items: Vec<_> = items
                    .into_iter()
                    .map(|item| self.reduce(field, item, frame))
                    .collect();
                items.sort_by_cached_key(|item| (subject(item), item.to_string()));
                // If a request names something twice, a broker may report the error once or twice.
                items.dedup_by(|a, b| a == b && has_error(a));
                items.into()
            }
            value if is_among(MADE_UP, field) => self.alias(value),
            Value::Number(epoch) if field == "member_epoch" && epoch.as_i64() > Some(0) => "an epoch".into(),
            Value::Number(time) => time.as_i64().map_or(time.into(), |number| self.time(number)),
            other => other,
        }
    }

    /// Returns whether a listed item belongs to another episode or is an internal topic. Responses that list everything
    /// include those.
    fn is_of_another_episode(&self, item: &Value) -> bool {
        let names = ["name", "group_id", "transactional_id", "user", "resource_name"]
            .map(|field| item[field].as_str());
        names.into_iter().flatten().any(|name| {
            let is_of_an_episode = name
                .strip_prefix('s')
                .is_some_and(|rest| rest.starts_with(|c: char| c.is_numeric()));
            is_of_an_episode && !name.starts_with(&self.prefix)
                || [
                    "barrier-",
                    "__consumer",
                    "__share",
                    "__transaction",
                    "first",
                    "dlq.",
                ]
                .iter()
                .any(|other| name.starts_with(other))
        })
    }

    fn alias(&mut self, value: Value) -> Value {
        let text = value.as_str().map_or(value.to_string(), String::from);
        if ["", "-1", "null", &Uuid::NONE.to_string()].contains(&&*text) {
            return value;
        }
        let next = format!("made up {}", self.aliases.len());
        self.aliases.entry(text).or_insert(next).as_str().into()
    }

    fn time(&self, number: i64) -> Value {
        const DAY_MS: i64 = 86_400_000;
        if (self.start_ms..self.start_ms + DAY_MS).contains(&number) {
            "the broker's time".into()
        } else {
            number.into()
        }
    }

    fn records(&mut self, bytes: &[u8]) -> Value {
        let mut inflater = Decompressor::new(MIB);
        let mut all = Vec::new();
        for (header, batch) in batches(bytes).map(Result::unwrap) {
            assert!(header.checksum_matches(batch));
            let producer = self.alias(header.producer_id.0.into());
            let text = |bytes: Option<&[u8]>| bytes.map(|bytes| bytes.escape_ascii().to_string());
            let records =
                RecordIter::new(&header, inflater.records(&header, batch).unwrap()).map(Result::unwrap);
            let records = records.map(|record| {
                let headers = Vec::from_iter(
                    record
                        .headers()
                        .map(|(name, value)| (text(Some(name)), text(value))),
                );
                json!([
                    record.offset_delta,
                    self.time(record.timestamp_ms),
                    text(record.key),
                    text(record.value),
                    headers
                ])
            });
            all.push(json!({
                "index": header.base_offset.0,
                "attributes": header.attributes,
                "leader_epoch": header.leader_epoch.0,
                "producer": [producer, header.producer_epoch, header.base_sequence],
                "records": Value::from_iter(records).to_string(),
            }));
        }
        all.into()
    }
}

fn bytes_of<'a>(range: &Value, frame: &'a [u8]) -> &'a [u8] {
    let [start, len] = ["start", "len"].map(|name| range[name].as_u64().unwrap() as usize);
    &frame[start..start + len]
}

/// Removes the aborted transactions that begin after a fetch's records. A broker may list them, and a consumer ignores
/// them.
fn drop_later_aborts(fields: &mut Map<String, Value>, frame: &[u8]) {
    let Some(range) = fields.get("records") else {
        return;
    };
    let last = batches(bytes_of(range, frame))
        .flatten()
        .map(|(header, _)| header.last_offset().0)
        .last();
    if let Some(Value::Array(aborted)) = fields.get_mut("aborted_transactions") {
        aborted.retain(|it| it["first_offset"].as_i64() <= last);
    }
}

/// Removes from a ShareFetch or ShareAcknowledge response what means nothing to a client: partitions with nothing to
/// report, a leader that comes without an error, and where one range of acquired records ends and the next begins.
fn simplify_share_response(fields: &mut Map<String, Value>) {
    if !fields.contains_key("acquisition_lock_timeout_ms") {
        return;
    }
    let topics = fields["responses"].as_array_mut().unwrap();
    for topic in topics.iter_mut() {
        topic["partitions"]
            .as_array_mut()
            .unwrap()
            .retain_mut(|partition| {
                partition.as_object_mut().unwrap().remove("current_leader");
                let Some(ranges) = partition.get_mut("acquired_records") else {
                    return true;
                };
                let each_record = ranges.as_array().unwrap().iter().flat_map(|range| {
                    let [first, last] =
                        ["first_offset", "last_offset"].map(|name| range[name].as_i64().unwrap());
                    (first..=last).map(|offset| format!("{offset}x{} ", range["delivery_count"]))
                });
                *ranges = String::from_iter(each_record).into();
                *ranges != "" || has_error(partition)
            });
    }
    topics.retain(|topic| topic["partitions"] != json!([]));
}

fn subject(item: &Value) -> String {
    let parts = SUBJECTS
        .split(' ')
        .chain(["api_key"])
        .filter_map(|field| item.get(field));
    Vec::from_iter(parts.map(|part| part.as_str().map_or(part.to_string(), String::from))).join("/")
}

pub struct Difference {
    /// The place of the difference in the response, such as `topics[orders].error_code`.
    pub path: String,
    pub kafka: String,
    pub ours: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} is {:.300} in Kafka and {:.300} here",
            self.path, self.kafka, self.ours
        )
    }
}

pub fn differences(kafka: &Value, ours: &Value) -> Vec<Difference> {
    let mut found = Vec::new();
    walk(String::new(), Some(kafka), Some(ours), &mut found);
    found
}

fn walk(path: String, kafka: Option<&Value>, ours: Option<&Value>, found: &mut Vec<Difference>) {
    if kafka == ours {
        return;
    }
    let Some((theirs, own)) = kafka.and_then(parts).zip(ours.and_then(parts)) else {
        let text = |value: Option<&Value>| {
            value.map_or("missing".into(), |value| value.to_string().replace('"', ""))
        };
        return found.push(Difference {
            path,
            kafka: text(kafka),
            ours: text(ours),
        });
    };
    let keys = BTreeSet::from_iter(theirs.keys().chain(own.keys()));
    let differing = Vec::from_iter(keys.into_iter().filter(|key| theirs.get(*key) != own.get(*key)));
    // If the error codes differ, the other differences only follow from that.
    let code = differing.iter().find(|key| key.ends_with("error_code"));
    for key in code.map_or(&differing[..], std::slice::from_ref) {
        walk(
            format!("{path}{key}"),
            theirs.get(*key).copied(),
            own.get(*key).copied(),
            found,
        );
    }
}

/// Returns an object's fields or an array's items, each under the text that it adds to a path.
fn parts(value: &Value) -> Option<BTreeMap<String, &Value>> {
    match value {
        Value::Object(fields) => Some(
            fields
                .iter()
                .map(|(field, value)| (format!(".{field}"), value))
                .collect(),
        ),
        Value::Array(items) if items.iter().all(Value::is_object) => {
            let mut parts = BTreeMap::new();
            for item in items {
                let mut key = format!("[{}]", subject(item));
                while parts.contains_key(&key) {
                    key += "+";
                }
                parts.insert(key, item);
            }
            Some(parts)
        }
        _ => None,
    }
}
