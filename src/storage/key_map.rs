//! Maps each key to its latest offset in a fixed amount of memory, for compaction. Kafka's counterpart is `OffsetMap`.
//!
//! The map holds a 128-bit SipHash-2-4 digest in place of each key. Every map draws its own random secret for that
//! function, and neither the secret nor a digest leaves the map's user, so a producer cannot choose keys that collide.
//! The table never grows or rehashes, so no insertion takes long.

use std::ops::Range;

use ring::rand::SystemRandom;
use siphasher::sip128::SipHasher24;

use crate::protocol::ids::Offset;
use crate::runtime::env::prefetch;

/// The most offsets that one map can cover, because a slot has 32 bits for its offset.
const MAX_OFFSETS: i64 = u32::MAX as i64;
/// How many slots [`KeyMap::digest`] prefetches. Most searches end within that many.
const PREFETCHED_SLOTS: usize = 8;

/// Stands for a key in the map that computed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyDigest([u32; 4]);

/// A digest, and then one more than the distance of the key's offset from the map's first offset. An empty slot is all
/// zeros. This is an array and not a struct so that the table is allocated as zeroed pages, which take no memory until
/// they are used.
type Slot = [u32; 5];

/// An open-addressing hash table with linear probing.
pub struct KeyMap {
    slots: Vec<Slot>,
    /// How many more keys may be inserted. An eighth of the slots stay empty, to keep the searches short.
    free_slots: usize,
    offsets: Range<Offset>,
    hasher: SipHasher24,
}

impl KeyMap {
    /// Creates a map for the records at `offsets` that takes at most `budget_bytes`. It always has room for one key, so
    /// that every pass of compaction makes progress.
    pub fn new(budget_bytes: usize, offsets: Range<Offset>) -> Self {
        let offset_count = (offsets.end - offsets.start).clamp(0, MAX_OFFSETS);
        // A small log gets a small table, which is at most half full.
        let slot_count = (budget_bytes / size_of::<Slot>())
            .min(2 * offset_count as usize)
            .max(2);
        let secret = ring::rand::generate(&SystemRandom::new()).expect("the kernel gives random bytes");
        Self {
            slots: vec![Slot::default(); slot_count],
            free_slots: slot_count * 7 / 8,
            offsets: offsets.start..offsets.start + offset_count,
            hasher: SipHasher24::new_with_key(&secret.expose()),
        }
    }

    /// Returns the offsets that may be inserted. They are the first [`MAX_OFFSETS`] of those that the map was made for.
    pub fn offsets(&self) -> Range<Offset> {
        self.offsets.clone()
    }

    /// Returns the digest of `key`, and starts loading its slot into the CPU's cache. A large table is rarely in that
    /// cache, so a caller saves time by computing several digests before it uses the first.
    #[inline]
    pub fn digest(&self, key: &[u8]) -> KeyDigest {
        let hash = self.hasher.hash(key).as_u128();
        let digest = KeyDigest(std::array::from_fn(|word| (hash >> (32 * word)) as u32));
        let first = self.first_slot(digest);
        prefetch(&self.slots[first..self.slots.len().min(first + PREFETCHED_SLOTS)]);
        digest
    }

    /// Returns the index at which the search for `digest` starts.
    fn first_slot(&self, digest: KeyDigest) -> usize {
        ((u64::from(digest.0[0]) * self.slots.len() as u64) >> 32) as usize
    }

    /// Returns the index of the slot that holds `digest`, or else of the empty slot in which it belongs.
    #[inline]
    fn find(&self, digest: KeyDigest) -> usize {
        let mut index = self.first_slot(digest);
        loop {
            let [stored @ .., distance] = self.slots[index];
            if distance == 0 || stored == digest.0 {
                return index;
            }
            index = if index + 1 < self.slots.len() {
                index + 1
            } else {
                0
            };
        }
    }

    /// Sets the latest offset of a key, which must be in [`Self::offsets`]. Returns `false` if the key is new and the
    /// map is full.
    #[inline]
    pub fn insert(&mut self, digest: KeyDigest, offset: Offset) -> bool {
        assert!(self.offsets.contains(&offset));
        let index = self.find(digest);
        let [stored @ .., distance] = &mut self.slots[index];
        if *distance == 0 {
            if self.free_slots == 0 {
                return false;
            }
            self.free_slots -= 1;
            *stored = digest.0;
        }
        *distance = (offset - self.offsets.start) as u32 + 1;
        true
    }

    /// Returns the offset that was last inserted for a key.
    #[inline]
    pub fn latest(&self, digest: KeyDigest) -> Option<Offset> {
        let [.., distance] = self.slots[self.find(digest)];
        Some(self.offsets.start + i64::from(distance.checked_sub(1)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;

    const ALL_OFFSETS: Range<Offset> = Offset(0)..Offset(i64::MAX);

    #[test]
    fn a_full_map_stays_in_its_budget_and_still_updates_its_keys() {
        let mut map = KeyMap::new(3200, ALL_OFFSETS);
        let keys: Vec<_> = (0..200).map(|number| map.digest(&vec![7; number])).collect();
        let count = (0..)
            .take_while(|&number| map.insert(keys[number], Offset(number as i64)))
            .count();
        assert_eq!((count, size_of_val(&*map.slots)), (140, 3200));
        for (number, &key) in keys.iter().enumerate() {
            assert_eq!(map.latest(key), (number < count).then_some(Offset(number as i64)));
        }
        assert!(map.insert(keys[1], Offset(500)));
        assert_eq!(map.latest(keys[1]), Some(Offset(500)));
    }

    #[test]
    fn digests_that_differ_in_any_one_bit_stay_apart() {
        let mut map = KeyMap::new(3200, ALL_OFFSETS);
        // Most of these start their search at the last slot, and so go on at the first.
        let digest = |bit: i64| {
            let mut words = [u32::MAX, 0, 0, 0];
            words[bit as usize / 32] ^= 1 << (bit % 32);
            KeyDigest(words)
        };
        assert!((0..128).all(|bit| map.insert(digest(bit), Offset(bit))));
        assert!((0..128).all(|bit| map.latest(digest(bit)) == Some(Offset(bit))));
        assert_eq!(map.latest(KeyDigest([u32::MAX, 0, 0, 0])), None);
    }

    #[test]
    fn each_map_has_a_secret_of_its_own_that_affects_the_whole_digest() {
        let digests = [(); 3].map(|()| KeyMap::new(1024, ALL_OFFSETS).digest(b"key").0);
        for word in 0..4 {
            assert!(digests.iter().any(|digest| digest[word] != digests[0][word]));
        }
    }

    #[test]
    fn a_map_covers_only_the_offsets_that_its_slots_can_hold() {
        let first = Offset(1 << 40);
        let mut map = KeyMap::new(1024, first..Offset(i64::MAX));
        assert_eq!(map.offsets(), first..first + MAX_OFFSETS);
        let key = map.digest(b"key");
        for offset in [first, first + (MAX_OFFSETS - 1)] {
            assert!(map.insert(key, offset));
            assert_eq!(map.latest(key), Some(offset));
        }
    }

    #[test]
    fn the_default_budget_holds_more_than_five_million_keys() {
        let map = KeyMap::new(Settings::default().cleaner_buffer_bytes, ALL_OFFSETS);
        assert!(map.free_slots > 5_800_000, "{}", map.free_slots);
    }
}
