//! Tells a cluster from a copy of itself, such as one that was started on snapshots of its disks.
//!
//! A copy has the cluster's id and topics, so its retention and deletions would remove the original's objects. A cluster
//! that uses the store therefore counts *generations* in its metadata, each with a random part, and stores an empty
//! object for each before it begins the next. It cannot go on once the store has an object for the same number or a
//! higher one that is not its own.
//!
//! Any node that starts may belong to a copy. The generation that it finds may be the original's too, but the next one
//! is not. So the node changes nothing in the store until the one after that has begun. An original that is running
//! has had a head start, and stores its object first.

use crate::protocol::wire::structs;

pub const GENERATION_DIR: &str = "generation";

structs! {
    /// A cluster's current generation. The record needs protocol version 2.
    #[derive(Copy)]
    StoreGeneration {
        /// This is 0 until the cluster has had a tiered topic.
        number: u64,
        /// Two copies that count on side by side differ in this.
        random: u64,
    }
}

impl StoreGeneration {
    /// Returns whether a cluster that has come from `at_start` to this generation has left any copy of itself behind.
    pub fn excludes_copies_of(&self, at_start: Self) -> bool {
        self.number >= at_start.number.saturating_add(2)
    }

    pub fn object(&self) -> String {
        format!("{GENERATION_DIR}/{:020}-{:016x}", self.number, self.random)
    }

    /// Returns whether `object` was stored by a copy of the cluster that is as far as this generation, or further.
    pub fn conflicts_with(&self, object: &str) -> bool {
        number_of(object).is_some_and(|number| number >= self.number) && object != self.object()
    }

    /// Returns whether a store with these objects has kept up with this generation, whose own object may be yet to come.
    pub fn follows(&self, objects: &[String]) -> bool {
        let newest = objects.iter().filter_map(|object| number_of(object)).max();
        newest.unwrap_or(0).saturating_add(1) >= self.number
    }

    /// Returns whether `object` can go once this generation is stored. The one before it stays, because a listing that
    /// is under way might otherwise miss both.
    pub fn outdates(&self, object: &str) -> bool {
        number_of(object).is_some_and(|number| number.saturating_add(1) < self.number)
    }
}

fn number_of(object: &str) -> Option<u64> {
    let name = object.strip_prefix(GENERATION_DIR)?.strip_prefix('/')?;
    name.split_once('-')?.0.parse().ok()
}
