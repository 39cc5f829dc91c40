//! What consumers put into the opaque bytes of a classic group: a subscription and an assignment.

use super::{Bytes, DecodeError, Reader, Wire, Writer, structs};

/// The protocol type of the groups whose bytes have this form.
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

/// Gives the value and its version. A later version only adds fields, so it reads as the latest known.
pub fn decode<T: Wire>(bytes: &Bytes) -> Result<(T, i16), DecodeError> {
    let mut from = Reader::new(&bytes.0, 0, false);
    from.version = from.value::<i16>()?.min(LATEST_VERSION);
    if from.version < 0 {
        return Err(DecodeError::Unknown("version of the consumer protocol"));
    }
    Ok((from.value()?, from.version))
}

pub fn encode(value: &impl Wire, version: i16) -> Bytes {
    let mut bytes = version.to_be_bytes().to_vec();
    value.write(&mut Writer::new(&mut bytes, &mut Vec::new(), version, false));
    Bytes(bytes)
}
