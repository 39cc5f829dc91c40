//! Helpers for lists.

use std::collections::BTreeSet;

/// Returns the keys that occur more than once.
pub fn repeated<K: Ord + Copy>(keys: impl IntoIterator<Item = K>) -> BTreeSet<K> {
    let mut seen = BTreeSet::new();
    keys.into_iter().filter(|key| !seen.insert(*key)).collect()
}
