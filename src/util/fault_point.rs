//! Bugs that a test can switch on in production code, to show that the simulator catches them.
//!
//! Production code marks each such place with `fault_point!(Name)`, where `Name` is a variant of `Bug`.

/// Evaluates to whether a test has planted the named `Bug` on this thread.
#[cfg(test)]
macro_rules! fault_point {
    ($bug:ident) => {
        $crate::util::fault_point::Bug::$bug.is_planted()
    };
}

/// Evaluates to `false`, because only a test can plant a bug. The compiler drops the faulty branch.
#[cfg(not(test))]
macro_rules! fault_point {
    ($bug:ident) => {
        false
    };
}

pub(crate) use fault_point;

/// A deliberate bug that a test can plant.
#[cfg(test)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// A replica that becomes a follower truncates its log to the high watermark that it knows.
    TruncatesToHighWatermark,
    /// A leader answers `acks=all` without waiting for its followers.
    AcknowledgesEarly,
    /// A coordinator treats a transaction as complete although a partition has not received its marker.
    CompletesEarly,
    /// The batches of a journal group count as durable as soon as their journal write has begun.
    AcknowledgesBeforeJournalWrite,
    /// A journal replay writes back entries that a truncation has voided.
    ReplaysTruncatedData,
    /// A leader goes on serving after its lease has expired.
    IgnoresLease,
    /// A leader hands over its leadership without waiting for its successor to catch up.
    HandsOverAtOnce,
    /// Local retention deletes a tiered log's segments although they have no confirmed copy in the object store.
    DeletesBeforeUpload,
    /// A leader answers a share consumer's acknowledgement without waiting for its followers.
    CommitsShareStateEarly,
    /// The controller elects the longest log although another replica has a newer share state.
    ElectsOldShareState,
    /// A share fetch acquires records whose locks are still held.
    IgnoresLocks,
}

#[cfg(test)]
thread_local! {
    static PLANTED: std::cell::Cell<Option<Bug>> = const { std::cell::Cell::new(None) };
}

#[cfg(test)]
impl Bug {
    /// Switches this bug on for the rest of the current thread's life, in place of any other.
    pub fn plant(self) {
        PLANTED.set(Some(self));
    }

    /// Returns whether this bug is switched on in the current thread.
    pub fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }
}
