//! Parses which records a viewer asks for, and writes the cursor with which the next page is asked for.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::StatusCode;

use crate::client::usual_partitions;
use crate::config::time::Time;
use crate::daemon::http::access::HttpError;
use crate::daemon::http::query::Query;
use crate::metadata::Topic;
use crate::protocol::ids::{Offset, PartitionIndex};
use crate::util::lists::distinct;

const MAX_RECORDS: usize = 50;
/// The most partitions that are read together. Their cursor must fit into a request's line.
const MAX_PARTITIONS: usize = 500;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    /// The oldest record comes first.
    Forward,
    Backward,
}

/// What is wanted from every partition.
pub struct Wanted {
    pub direction: Direction,
    pub key: Option<Vec<u8>>,
    /// The most records on the page.
    pub limit: usize,
}

/// Where the reading of a partition starts.
#[derive(Clone, Copy, Default)]
pub enum Start {
    /// At the start of the log when reading forward, and at its end when reading backward.
    #[default]
    Edge,
    Time(i64),
    /// At an offset that the viewer has typed, and which must be in the log.
    Offset(Offset),
    /// Where the previous page ended. Retention may have passed that offset since.
    Cursor(Offset),
}

pub struct RecordQuery {
    pub wanted: Wanted,
    pub starts: Vec<(PartitionIndex, Start)>,
    /// How the viewer's time was understood.
    pub time: Option<Time>,
}

pub fn invalid(reason: impl Into<String>) -> HttpError {
    HttpError::new(StatusCode::BAD_REQUEST, reason.into())
}

impl RecordQuery {
    pub fn parse(query: &Query, topic: &Topic) -> Result<Self, HttpError> {
        let at = || query.get("at").unwrap_or_default().trim();
        let mut time = None;
        let (direction, start) = match query.get("from").unwrap_or("newest") {
            "newest" => (Direction::Backward, Start::Edge),
            "oldest" => (Direction::Forward, Start::Edge),
            "offset" => (Direction::Forward, Start::Offset(parse_offset(at())?)),
            "time" => {
                let time = time.insert(Time::parse_in_utc(at()).map_err(invalid)?);
                (Direction::Forward, Start::Time(time.as_ms()))
            }
            _ => return Err(invalid("from must be newest, oldest, offset or time")),
        };
        let key = match (query.get("key"), query.get("key_base64")) {
            (Some(_), Some(_)) => return Err(invalid("give either key or key_base64")),
            (_, Some(encoded)) => {
                let decoded = STANDARD.decode(encoded.trim());
                Some(decoded.map_err(|error| invalid(format!("the key is not base64: {error}")))?)
            }
            (text, None) => text.map(|text| text.as_bytes().to_vec()),
        };
        let limit = (query
            .get("limit")
            .map_or(Some(MAX_RECORDS), |text| text.parse().ok()))
        .filter(|limit| (1..=MAX_RECORDS).contains(limit))
        .ok_or_else(|| invalid(format!("limit must be from 1 to {MAX_RECORDS}")))?;
        let starts = match query.get("cursor") {
            Some(cursor) => parse_cursor(cursor, start, topic)
                .ok_or_else(|| invalid("the cursor is not one of this topic"))?,
            None => {
                let chosen = query.get("partitions").unwrap_or_default().trim();
                let partitions = choose_partitions(chosen, key.as_deref(), topic.partitions.len())?;
                if matches!(start, Start::Offset(_)) && partitions.len() > 1 {
                    return Err(invalid(
                        "each partition has its own offsets, so choose one partition",
                    ));
                }
                partitions
                    .into_iter()
                    .map(|position| (PartitionIndex::at(position), start))
                    .collect()
            }
        };
        Ok(Self {
            wanted: Wanted {
                direction,
                key,
                limit,
            },
            starts,
            time,
        })
    }
}

/// Parses an offset, which may have the commas with which the dashboard shows it.
fn parse_offset(text: &str) -> Result<Offset, HttpError> {
    match text.replace(',', "").parse() {
        Ok(offset @ 0..) => Ok(Offset(offset)),
        _ => Err(invalid("expected an offset, such as 0 or 1500")),
    }
}

/// Returns the partitions that `text` names. An empty text means those where the common clients put `key`, or without a
/// key the same as `all`, which is the first [`MAX_PARTITIONS`].
fn choose_partitions(text: &str, key: Option<&[u8]>, count: usize) -> Result<BTreeSet<usize>, HttpError> {
    if let ("", Some(key)) = (text, key) {
        return Ok(usual_partitions(key, count)
            .into_iter()
            .take(MAX_PARTITIONS)
            .collect());
    }
    if text.is_empty() || text.eq_ignore_ascii_case("all") {
        return Ok((0..count.min(MAX_PARTITIONS)).collect());
    }
    let mut chosen = BTreeSet::new();
    for item in text.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = match [first, last].map(|number| number.trim().parse::<usize>()) {
            [Ok(first), Ok(last)] if first <= last => first..=last,
            _ => return Err(invalid("expected partitions such as 3, 0-5,8 or all")),
        };
        if *range.end() >= count {
            let last = count - 1;
            return Err(invalid(format!(
                "the topic has no partition {}: its last is {last}",
                range.end()
            )));
        }
        chosen.extend(range.take(MAX_PARTITIONS + 1));
        if chosen.len() > MAX_PARTITIONS {
            return Err(invalid(format!(
                "choose at most {MAX_PARTITIONS} partitions at once"
            )));
        }
    }
    Ok(chosen)
}

/// Writes a cursor, such as `2-150.0-98.1`. A partition has no offset if its leader has yet to say where it starts.
pub fn cursor(positions: impl Iterator<Item = (PartitionIndex, Option<Offset>)>) -> String {
    let entries = positions.map(|(index, offset)| match offset {
        Some(offset) => format!("{index}-{offset}"),
        None => index.to_string(),
    });
    entries.collect::<Vec<_>>().join(".")
}

fn parse_cursor(text: &str, start: Start, topic: &Topic) -> Option<Vec<(PartitionIndex, Start)>> {
    let parse_entry = |entry: &str| {
        let (index, start) = match entry.split_once('-') {
            Some((index, offset)) => (index, Start::Cursor(parse_offset(offset).ok()?)),
            None => (entry, start),
        };
        let index = PartitionIndex(index.parse().ok()?);
        topic.partition(index).map(|_| (index, start))
    };
    let starts: Vec<_> = text.split('.').map(parse_entry).collect::<Option<_>>()?;
    let is_valid =
        starts.len() <= MAX_PARTITIONS && distinct(&starts, |(index, _)| index).count() == starts.len();
    is_valid.then_some(starts)
}
