//! Chooses a key's partition as Kafka's Java client does, so that both send the same key to the same
//! partition.

const SEED: u32 = 0x9747_b28c;
const MULTIPLIER: u32 = 0x5bd1_e995;

pub fn partition(key: &[u8], partition_count: usize) -> usize {
    // The mask clears the sign bit, as the Java client's `Utils.toPositive` does.
    (murmur2(key) & 0x7fff_ffff) as usize % partition_count
}

/// Computes Austin Appleby's 32-bit MurmurHash2.
fn murmur2(bytes: &[u8]) -> u32 {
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
                (murmur2(key.as_bytes()) as i32, partition(key.as_bytes(), 12)),
                (hash, expected),
                "{key}"
            );
        }
    }
}
