//! Chooses a key's partition as the common Kafka clients do. Their defaults disagree with each other.

use std::collections::BTreeSet;

use clap::ValueEnum;

/// A way of choosing a key's partition.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Partitioner {
    /// As the Java client, franz-go, KafkaJS and kafka-python do
    Murmur2,
    /// As librdkafka does, and so kcat and Confluent's clients
    Crc32,
    /// As Sarama does
    Fnv1a,
}

impl Partitioner {
    pub fn partition(self, key: &[u8], partition_count: usize) -> usize {
        let hash = match self {
            // The mask clears the sign bit, as the Java client's `Utils.toPositive` does.
            Self::Murmur2 => murmur2(key) & 0x7fff_ffff,
            Self::Crc32 => crc32fast::hash(key),
            Self::Fnv1a => (fnv1a(key) as i32).unsigned_abs(),
        };
        hash as usize % partition_count
    }
}

/// Returns each partition to which one of the common clients sends `key` by default.
pub fn usual_partitions(key: &[u8], partition_count: usize) -> BTreeSet<usize> {
    // librdkafka sends an empty key to a random partition.
    if key.is_empty() {
        return (0..partition_count).collect();
    }
    Partitioner::value_variants()
        .iter()
        .map(|partitioner| partitioner.partition(key, partition_count))
        .collect()
}

/// Computes the 32-bit FNV-1a hash.
fn fnv1a(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |hash, &byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    })
}

/// Computes Austin Appleby's 32-bit MurmurHash2.
fn murmur2(bytes: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const MULTIPLIER: u32 = 0x5bd1_e995;
    let (words, tail) = bytes.as_chunks::<4>();
    let mut hash = SEED ^ bytes.len() as u32;
    for word in words {
        let word = u32::from_le_bytes(*word).wrapping_mul(MULTIPLIER);
        hash = hash.wrapping_mul(MULTIPLIER) ^ (word ^ word >> 24).wrapping_mul(MULTIPLIER);
    }
    if !tail.is_empty() {
        let word = tail
            .iter()
            .rev()
            .fold(0, |word, &byte| word << 8 | u32::from(byte));
        hash = (hash ^ word).wrapping_mul(MULTIPLIER);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(MULTIPLIER);
    hash ^ hash >> 15
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_land_where_the_java_client_puts_them() {
        // Each row has a key, its hash, and its partition out of 12, as the Java client 4.4 computes them.
        for (key, hash, expected) in [
            ("", 275646681, 9),
            ("a", -1563381124, 4),
            ("ab", 316155434, 2),
            ("abc", 479470107, 3),
            ("abcd", -1323649548, 8),
            ("user-42", 1459644460, 4),
            ("añejo", 307820473, 1),
            ("ñ", -881189238, 2),
            ("a rather longer key, of several blocks", -406335573, 11),
        ] {
            assert_eq!(
                (
                    murmur2(key.as_bytes()) as i32,
                    Partitioner::Murmur2.partition(key.as_bytes(), 12)
                ),
                (hash, expected),
                "{key}"
            );
        }
    }
}
