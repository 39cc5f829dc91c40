//! Keeps an idempotent producer's first batches in order.
//!
//! A log lets a producer that it does not know start at any sequence number, since it may have forgotten
//! it. So if a first batch is refused because the shard does not lead yet, and the second, already on its
//! way, finds that it does, the second would be stored ahead. A connection therefore remembers what it
//! has refused.

use std::time::{Duration, Instant};

use crate::batch::Header;
use crate::ids::{ProducerId, Uuid};

const MAX_REMEMBERED: usize = 1024;
const REMEMBERED_FOR: Duration = Duration::from_secs(30);

/// A partition as a request names it, and a producer in one epoch.
#[derive(PartialEq)]
pub struct Stream(Box<str>, Uuid, i32, ProducerId, i16);

impl Stream {
    pub fn of(name: &str, topic_id: Uuid, index: i32, header: &Header) -> Self {
        Self(
            name[..name.floor_char_boundary(255)].into(),
            topic_id,
            index,
            header.producer_id,
            header.producer_epoch,
        )
    }
}

/// The streams whose batch with sequence number 0 was refused.
#[derive(Default)]
pub struct Refusals(Vec<(Stream, Instant)>);

impl Refusals {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn remember(&mut self, stream: Stream, now: Instant) {
        self.0.retain(|(known, until)| *known != stream && now < *until);
        if self.0.len() < MAX_REMEMBERED {
            self.0.push((stream, now + REMEMBERED_FOR));
        }
    }

    pub fn holds_back(&mut self, stream: &Stream, now: Instant) -> bool {
        self.0.retain(|(_, until)| now < *until);
        self.0.iter().any(|(known, _)| known == stream)
    }
}
