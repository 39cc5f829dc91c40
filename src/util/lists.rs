//! Helpers for lists.

use std::collections::BTreeSet;

/// Returns the keys that occur more than once.
pub fn repeated<K: Ord + Copy>(keys: impl IntoIterator<Item = K>) -> BTreeSet<K> {
    let mut seen = BTreeSet::new();
    keys.into_iter().filter(|key| !seen.insert(*key)).collect()
}

/// Returns copies of the keys that occur more than once, for a caller that goes on to move the keys.
pub fn repeated_owned<'a, K: Ord + Clone + 'a>(keys: impl IntoIterator<Item = &'a K>) -> BTreeSet<K> {
    repeated(keys).into_iter().cloned().collect()
}

/// Returns the items without those whose key has appeared before. A request's handler answers only these, because a
/// small request could otherwise get a huge response by naming one large resource many times.
pub fn distinct<'a, T, K: Ord + 'a>(
    items: &'a [T],
    key: impl Fn(&'a T) -> &'a K,
) -> impl Iterator<Item = &'a T> {
    let mut seen = BTreeSet::new();
    items.iter().filter(move |item| seen.insert(key(item)))
}
