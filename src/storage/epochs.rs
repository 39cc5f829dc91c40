//! The offset at which each leader epoch began, like Kafka's `LeaderEpochFileCache`.

use std::fmt;

use crate::protocol::ids::{LeaderEpoch, Offset};

/// One leader epoch and the offset of its first record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct EpochEntry {
    epoch: LeaderEpoch,
    start: Offset,
}

/// The leader epochs of a log, in rising order of both epoch and offset. An epoch that got no record is dropped when
/// the next one begins, so elections in an idle partition do not make the list grow.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LeaderEpochs(Vec<EpochEntry>);

impl LeaderEpochs {
    /// Returns the latest epoch, or `NONE` if no epoch has begun.
    pub fn latest(&self) -> LeaderEpoch {
        self.0.last().map_or(LeaderEpoch::NONE, |entry| entry.epoch)
    }

    /// Returns the offset at which the latest epoch began, or 0 if no epoch has begun.
    pub fn latest_start(&self) -> Offset {
        self.0.last().map_or(Offset(0), |entry| entry.start)
    }

    /// Records that `epoch` begins at `start`, and drops every entry that is not earlier in both epoch and offset.
    pub fn begin(&mut self, epoch: LeaderEpoch, start: Offset) {
        self.0.retain(|entry| entry.epoch < epoch && entry.start < start);
        self.0.push(EpochEntry { epoch, start });
    }

    /// Drops the epochs that begin at `offset` or later.
    pub fn forget_from(&mut self, offset: Offset) {
        self.0.retain(|entry| entry.start < offset);
    }

    /// Returns the epoch of the record at `offset`, or `NONE` if that offset precedes every known epoch.
    pub fn epoch_at(&self, offset: Offset) -> LeaderEpoch {
        self.0
            .iter()
            .rfind(|entry| entry.start <= offset)
            .map_or(LeaderEpoch::NONE, |entry| entry.epoch)
    }

    /// Returns the latest epoch that is not above `wanted`, with its end offset, as OffsetForLeaderEpoch needs them. If
    /// every known epoch is later, returns `wanted` with the start of the first. Returns `None` if `wanted` is `NONE`
    /// or above the latest epoch.
    pub fn end_of(&self, wanted: LeaderEpoch, log_end: Offset) -> Option<(LeaderEpoch, Offset)> {
        if wanted == LeaderEpoch::NONE {
            return None;
        }
        let (up_to, later) = self
            .0
            .split_at(self.0.partition_point(|entry| entry.epoch <= wanted));
        let found = up_to.last().map_or(wanted, |entry| entry.epoch);
        match later.first() {
            Some(next) => Some((found, next.start)),
            None => (self.latest() == wanted).then_some((wanted, log_end)),
        }
    }

    /// Parses the text of Kafka's `leader-epoch-checkpoint` file, which `Display` writes. Returns `None` if the text is
    /// malformed or incomplete.
    pub fn parse(text: &str) -> Option<Self> {
        let mut lines = text.strip_prefix("0\n")?.strip_suffix('\n')?.lines();
        let count: usize = lines.next()?.parse().ok()?;
        let mut epochs = Self::default();
        for line in lines {
            let (epoch, start) = line.split_once(' ')?;
            epochs.0.push(EpochEntry {
                epoch: LeaderEpoch(epoch.parse().ok()?),
                start: Offset(start.parse().ok()?),
            });
        }
        let rising = epochs
            .0
            .is_sorted_by(|one, next| one.epoch < next.epoch && one.start < next.start);
        (rising && epochs.0.len() == count).then_some(epochs)
    }
}

impl fmt::Display for LeaderEpochs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "0\n{}", self.0.len())?;
        self.0
            .iter()
            .try_for_each(|EpochEntry { epoch, start }| writeln!(f, "{epoch} {start}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_ends_where_the_next_one_with_records_begins() {
        let mut epochs = LeaderEpochs::default();
        for (epoch, start) in [(1, 0), (2, 10), (3, 10), (5, 30), (6, 25)] {
            epochs.begin(LeaderEpoch(epoch), Offset(start));
        }
        assert_eq!(epochs.to_string(), "0\n3\n1 0\n3 10\n6 25\n");
        let end = |epoch| {
            epochs
                .end_of(LeaderEpoch(epoch), Offset(40))
                .map(|(epoch, end)| (epoch.0, end.0))
        };
        assert_eq!(
            [-1, 0, 2, 5, 6, 7].map(end),
            [
                None,
                Some((0, 0)),
                Some((1, 10)),
                Some((3, 25)),
                Some((6, 40)),
                None
            ]
        );
        assert_eq!(epochs.epoch_at(Offset(24)), LeaderEpoch(3));
        assert_eq!(LeaderEpochs::parse(&epochs.to_string()), Some(epochs));
        assert_eq!(LeaderEpochs::parse("0\n2\n1 0\n"), None);
        assert_eq!(LeaderEpochs::parse("0\n1\n1 10"), None);
    }
}
