//! Holds a [`Delivery`] for every offset from a start offset on, as runs of offsets that have the same one.

use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use crate::protocol::ids::Offset;

/// The end of the last run, which stands for all the offsets that have never been delivered.
const NO_END: Offset = Offset(i64::MAX);
pub(super) const ALL_OFFSETS: Range<Offset> = Offset(0)..NO_END;

/// The reason why a record becomes a dead letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeadLetterCause {
    Rejected,
    /// The record has been delivered as often as `share.delivery.count.limit` allows.
    Exhausted,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Status {
    #[default]
    Available,
    Acquired {
        member: Rc<str>,
        until: Instant,
    },
    /// The record must still be written to the dead-letter topic. Kafka calls this `ARCHIVING`.
    DeadLetter(DeadLetterCause),
    /// The record is never delivered again. This covers Kafka's `ACKNOWLEDGED` and `ARCHIVED`.
    Done,
}

/// How far the delivery of one record has come. The default is a record that has never been delivered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Delivery {
    pub status: Status,
    pub count: u8,
}

impl Delivery {
    /// The count is forgotten, so that all finished neighbours merge into one run.
    pub const DONE: Self = Self {
        status: Status::Done,
        count: 0,
    };
}

struct Run {
    end: Offset,
    delivery: Delivery,
}

/// The first run is never done, neighbours always differ, and the last run ends at [`NO_END`].
pub(super) struct Runs {
    start: Offset,
    runs: Vec<Run>,
}

impl Runs {
    /// Creates the runs from `start` on. Each of `deliveries` comes with its end, and the ends must not fall.
    pub fn new(start: Offset, deliveries: impl Iterator<Item = (Offset, Delivery)>) -> Self {
        let mut runs = Self {
            start,
            runs: Vec::new(),
        };
        for (end, delivery) in deliveries.chain([(NO_END, Delivery::default())]) {
            if end > runs.runs.last().map_or(runs.start, |last| last.end) {
                runs.push(end, delivery);
            }
        }
        runs
    }

    /// Returns the first offset that is not done.
    pub fn start(&self) -> Offset {
        self.start
    }

    /// Returns the offset from which no record has been delivered or skipped.
    pub fn end(&self) -> Offset {
        self.runs.iter().rev().nth(1).map_or(self.start, |run| run.end)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Range<Offset>, &Delivery)> {
        let mut start = self.start;
        (self.runs.iter()).map(move |run| (std::mem::replace(&mut start, run.end)..run.end, &run.delivery))
    }

    /// Returns the deliveries of the offsets in `range`, which must not be empty.
    pub fn within(&self, range: Range<Offset>) -> impl Iterator<Item = &Delivery> {
        let first = self.runs.partition_point(|run| run.end <= range.start);
        let last = self.runs.partition_point(|run| run.end < range.end);
        self.runs[first..=last].iter().map(|run| &run.delivery)
    }

    /// Calls `apply` for each piece of a run that lies in one of the ranges of `changes`, with that range's value and
    /// the number of offsets in the piece. The ranges must rise and not overlap. This is one pass however many they are.
    pub fn change<T: Copy>(
        &mut self,
        changes: impl IntoIterator<Item = (Range<Offset>, T)>,
        mut apply: impl FnMut(&mut Delivery, T, u64),
    ) {
        let mut changes = changes.into_iter().peekable();
        let mut at = self.start;
        let emptied = Vec::with_capacity(self.runs.len() + 2);
        for run in std::mem::replace(&mut self.runs, emptied) {
            while at < run.end {
                while changes.next_if(|(range, _)| range.end <= at).is_some() {}
                let mut delivery = run.delivery.clone();
                let end = match changes.peek() {
                    Some((range, value)) if range.start <= at => {
                        let end = run.end.min(range.end);
                        apply(&mut delivery, *value, (end - at) as u64);
                        end
                    }
                    Some((range, _)) => run.end.min(range.start),
                    None => run.end,
                };
                self.push(end, delivery);
                at = end;
            }
        }
    }

    fn push(&mut self, end: Offset, delivery: Delivery) {
        match self.runs.last_mut() {
            None if delivery.status == Status::Done => self.start = end,
            Some(last) if last.delivery == delivery => last.end = end,
            _ => self.runs.push(Run { end, delivery }),
        }
    }
}
