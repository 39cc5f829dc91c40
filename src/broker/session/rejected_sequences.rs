//! Keeps in order the batches of an idempotent producer that a log does not know.
//!
//! A log lets a producer that it does not know start at any sequence number, since it may have forgotten
//! it. So if a first batch is refused because the shard does not lead yet, and the second, already on its
//! way, finds that it does, the second would be stored ahead. A connection therefore remembers what it
//! has refused.

use std::time::{Duration, Instant};

use crate::protocol::batch::Header;
use crate::protocol::ids::{ProducerId, Uuid};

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

struct Refused {
    stream: Stream,
    /// That of the earliest batch.
    sequence: i32,
    until: Instant,
}

#[derive(Default)]
pub struct Refusals(Vec<Refused>);

impl Refusals {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn remember(&mut self, stream: Stream, sequence: i32, now: Instant) {
        if self.holds_back(&stream, sequence, now) {
            return;
        }
        self.0.retain(|refused| refused.stream != stream);
        if self.0.len() < MAX_REMEMBERED {
            self.0.push(Refused { stream, sequence, until: now + REMEMBERED_FOR });
        }
    }

    /// Whether an earlier batch of the stream was refused. Sequence numbers wrap from the largest to zero.
    pub fn holds_back(&mut self, stream: &Stream, sequence: i32, now: Instant) -> bool {
        self.0.retain(|refused| now < refused.until);
        let is_earlier =
            |refused: &Refused| (1..1 << 30).contains(&(sequence.wrapping_sub(refused.sequence) & i32::MAX));
        self.0.iter().any(|refused| is_earlier(refused) && refused.stream == *stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_follows_the_earliest_refused_batch_is_held_back_for_a_while() {
        let stream = |index| Stream("t".into(), Uuid::NONE, index, ProducerId(1), 0);
        let mut refusals = Refusals::default();
        let start = Instant::now();
        refusals.remember(stream(0), i32::MAX - 1, start);
        refusals.remember(stream(0), 3, start + REMEMBERED_FOR / 2);
        let held =
            [i32::MAX - 2, i32::MAX - 1, i32::MAX, 3].map(|it| refusals.holds_back(&stream(0), it, start));
        assert_eq!(held, [false, false, true, true]);
        assert!(!refusals.holds_back(&stream(1), 3, start));
        assert!(!refusals.holds_back(&stream(0), 5, start + REMEMBERED_FOR));
    }
}
