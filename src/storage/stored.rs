//! The checksummed envelope of Raudal's own files: a magic, a version, the content, and a CRC-32 of those three.

use crate::protocol::wire::{DecodeError, Reader, Wire, Writer};

/// The version of the envelope and of the encoding inside it. The data directory has a separate number, `raudal.format`
/// in its `meta.properties`.
const ENCODING_VERSION: u16 = 1;

/// The first bytes of a file, which identify its kind.
pub type Magic = [u8; 8];

/// The reason why the bytes of a checksummed file cannot be decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoredError {
    #[error("it does not start with the magic of this kind of file")]
    Magic,
    #[error("its checksum does not match")]
    Checksum,
    #[error("it has version {0}, and this release reads only version {ENCODING_VERSION}")]
    Version(u16),
    #[error(transparent)]
    Content(#[from] DecodeError),
}

/// Appends `value` to `out` in Kafka's flexible encoding, whose tagged fields let a later release add fields.
pub fn encode(value: &impl Wire, out: &mut Vec<u8>) {
    value.write(&mut Writer::new(
        out,
        &mut Vec::new(),
        ENCODING_VERSION as i16,
        true,
    ));
}

/// Decodes the output of [`encode`] from this node's own files. The caller must have verified a checksum first, because
/// [`Reader::trusted`] puts no limit on the number of elements that are decoded.
pub fn decode<T: Wire>(bytes: &[u8]) -> Result<T, DecodeError> {
    Reader::new(bytes, ENCODING_VERSION as i16, true)
        .trusted()
        .value()
}

/// Decodes the output of [`encode`] that another node has sent.
pub fn decode_received<T: Wire>(bytes: &[u8]) -> Result<T, DecodeError> {
    Reader::new(bytes, ENCODING_VERSION as i16, true).bulk().value()
}

/// Returns the content of a file that holds `value` in the checksummed envelope.
pub fn encode_checksummed(magic: Magic, value: &impl Wire) -> Vec<u8> {
    let mut bytes = [&magic[..], &ENCODING_VERSION.to_be_bytes()].concat();
    encode(value, &mut bytes);
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

/// Checks the magic, the checksum and the version of a file that [`encode_checksummed`] wrote, and returns its value.
pub fn decode_checksummed<T: Wire>(magic: Magic, bytes: &[u8]) -> Result<T, StoredError> {
    let (covered, checksum) = bytes.split_last_chunk().ok_or(StoredError::Magic)?;
    let rest = covered.strip_prefix(&magic).ok_or(StoredError::Magic)?;
    let (version, content) = rest.split_first_chunk().ok_or(StoredError::Magic)?;
    if crc32fast::hash(covered) != u32::from_be_bytes(*checksum) {
        return Err(StoredError::Checksum);
    }
    match u16::from_be_bytes(*version) {
        ENCODING_VERSION => Ok(decode(content)?),
        other => Err(StoredError::Version(other)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_change_to_a_checksummed_file_is_noticed() {
        let file = encode_checksummed(*b"EXAMPLE1", &"content".to_owned());
        assert_eq!(decode_checksummed(*b"EXAMPLE1", &file), Ok("content".to_owned()));
        assert_eq!(
            decode_checksummed::<String>(*b"EXAMPLE2", &file),
            Err(StoredError::Magic)
        );
        for at in 0..file.len() {
            let mut damaged = file.clone();
            damaged[at] ^= 0x10;
            assert!(decode_checksummed::<String>(*b"EXAMPLE1", &damaged).is_err());
            assert!(decode_checksummed::<String>(*b"EXAMPLE1", &file[..at]).is_err());
        }
    }
}
