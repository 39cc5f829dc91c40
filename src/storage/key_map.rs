//! Maps each key to its latest offset in a fixed amount of memory, for compaction. Kafka's counterpart is `OffsetMap`.
//!
//! The map holds whole keys, so a hash collision costs a comparison and can never drop a record. Its table never grows
//! or rehashes, so no insertion takes long.

use std::hash::{BuildHasher, RandomState};

use crate::protocol::ids::Offset;

/// The bytes in front of each key in `entries`: an 8-byte offset and the key's 4-byte length.
const ENTRY_HEAD_BYTES: usize = 12;

/// An open-addressing hash table with linear probing.
pub struct KeyMap<S = RandomState> {
    /// The high 32 bits of a slot are the low half of its key's hash. The low 32 bits are one more than the position of
    /// the key's entry in `entries`. An empty slot is 0.
    slots: Vec<u64>,
    /// The entries, one after another. Each is an offset, the key's length and the key.
    entries: Vec<u8>,
    /// How many more keys may be inserted. A quarter of the slots stay empty, to keep the probes short.
    free_slots: usize,
    hasher: S,
}

/// The outcome of looking for a key.
enum Lookup {
    /// The key's entry starts at this position in `entries`.
    Found(usize),
    /// The key is absent. It belongs in `slot`, whose high bits must then be `tag`.
    Vacant { slot: usize, tag: u64 },
}

impl<S: BuildHasher + Default> KeyMap<S> {
    /// Creates a map that takes at most `budget_bytes`, unless its first key alone is too large for that. `max_keys` is
    /// the most keys that the caller can have, and only keeps the compaction of a small log from allocating a large
    /// table.
    pub fn new(budget_bytes: usize, max_keys: usize) -> Self {
        // The slots get at most a third of the budget, and the entries get the rest. Two slots for each key are enough,
        // since three quarters of the slots may be filled.
        let slot_count = (budget_bytes / 3 / size_of::<u64>())
            .min(max_keys.saturating_mul(2))
            .max(4);
        let entries = Vec::with_capacity(budget_bytes.saturating_sub(slot_count * size_of::<u64>()));
        Self {
            slots: vec![0; slot_count],
            entries,
            free_slots: slot_count * 3 / 4,
            hasher: S::default(),
        }
    }

    fn find(&self, key: &[u8]) -> Lookup {
        let hash = self.hasher.hash_one(key);
        let mut slot = (((hash >> 32) * self.slots.len() as u64) >> 32) as usize;
        let tag = hash << 32;
        while self.slots[slot] != 0 {
            if self.slots[slot] >> 32 == tag >> 32 {
                let entry = self.slots[slot] as u32 as usize - 1;
                let (len, rest) = self.entries[entry + 8..].split_at(4);
                if len == (key.len() as u32).to_ne_bytes() && rest.starts_with(key) {
                    return Lookup::Found(entry);
                }
            }
            slot = (slot + 1) % self.slots.len();
        }
        Lookup::Vacant { slot, tag }
    }

    /// Sets the latest offset of `key`. Returns `false` if the key is new and the map is full. The first key always
    /// fits, so that every pass of compaction makes progress.
    pub fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        match self.find(key) {
            Lookup::Found(entry) => self.entries[entry..entry + 8].copy_from_slice(&offset.0.to_ne_bytes()),
            Lookup::Vacant { slot, tag } => {
                let fits = self.entries.capacity() - self.entries.len() >= ENTRY_HEAD_BYTES + key.len();
                if self.free_slots == 0 || (!fits && !self.entries.is_empty()) {
                    return false;
                }
                self.slots[slot] = tag | (self.entries.len() as u64 + 1);
                self.free_slots -= 1;
                self.entries.reserve_exact(ENTRY_HEAD_BYTES + key.len());
                self.entries.extend(offset.0.to_ne_bytes());
                self.entries.extend((key.len() as u32).to_ne_bytes());
                self.entries.extend_from_slice(key);
            }
        }
        true
    }

    /// Returns the offset that was last inserted for `key`.
    pub fn latest(&self, key: &[u8]) -> Option<Offset> {
        let Lookup::Found(entry) = self.find(key) else {
            return None;
        };
        Some(Offset(i64::from_ne_bytes(*self.entries[entry..].first_chunk()?)))
    }
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasherDefault, Hasher};

    use super::*;

    #[derive(Default)]
    struct Colliding;

    impl Hasher for Colliding {
        fn finish(&self) -> u64 {
            u64::MAX
        }

        fn write(&mut self, _: &[u8]) {}
    }

    #[test]
    fn keys_stay_apart_although_every_hash_collides_and_memory_stays_in_its_budget() {
        let mut map = KeyMap::<BuildHasherDefault<Colliding>>::new(3000, usize::MAX);
        let key = |number: i64| number.to_string().into_bytes();
        let count = (0..)
            .take_while(|&number| map.insert(&key(number), Offset(number)))
            .count() as i64;
        assert!(
            count > 80 && map.slots.len() * 8 + map.entries.capacity() <= 3000,
            "{count}"
        );
        assert!(
            map.insert(&key(1), Offset(500)),
            "a known key needs no more memory"
        );
        assert_eq!(
            [1, 10, count].map(|number| map.latest(&key(number))),
            [Some(Offset(500)), Some(Offset(10)), None]
        );
    }

    #[test]
    fn a_first_key_larger_than_the_budget_still_fits() {
        let mut map: KeyMap = KeyMap::new(100, 10);
        assert!(map.insert(&[7; 1000], Offset(3)) && !map.insert(b"next", Offset(4)));
        assert_eq!(map.latest(&[7; 1000]), Some(Offset(3)));
    }
}
