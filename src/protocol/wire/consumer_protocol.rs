//! The subscription and the assignment that consumers put into the opaque bytes of a classic group's JoinGroup and
//! SyncGroup.

use bytes::Bytes;

use super::{DecodeError, Reader, Wire, Writer, structs};

/// The protocol type of the groups whose members use these formats.
pub const PROTOCOL_TYPE: &str = "consumer";
pub const LATEST_VERSION: i16 = 3;

structs! {
    Subscription {
        topics: Vec<String>,
        user_data: Option<Bytes>,
        owned_partitions: Vec<NamedPartitions> [1..],
        generation_id: i32 [2..] = -1,
        rack_id: Option<String> [3..],
    }
    Assignment { assigned_partitions: Vec<NamedPartitions>, user_data: Option<Bytes> }
    NamedPartitions { topic: String, partitions: Vec<i32> }
}

/// Decodes a subscription or an assignment, and returns it with its version. Newer versions only add fields at the end,
/// so they are read and reported as [`LATEST_VERSION`].
pub fn decode<T: Wire>(bytes: &Bytes) -> Result<(T, i16), DecodeError> {
    let mut from = Reader::new(bytes, 0, false);
    from.version = from.value::<i16>()?.min(LATEST_VERSION);
    if from.version < 0 {
        return Err(DecodeError::Unknown("version of the consumer protocol"));
    }
    Ok((from.value()?, from.version))
}

/// Encodes a subscription or an assignment, preceded by its version.
pub fn encode(value: &impl Wire, version: i16) -> Bytes {
    let mut bytes = version.to_be_bytes().to_vec();
    value.write(&mut Writer::new(&mut bytes, &mut Vec::new(), version, false));
    Bytes::from(bytes)
}
