//! Reads a small input whole. The bound keeps a wrong path, such as that of a device or a log, from using up memory.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Reads `input` to its end, and fails if it has more than `max_bytes`.
pub fn read(input: impl Read, max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if input.take(max_bytes as u64 + 1).read_to_end(&mut bytes)? > max_bytes {
        return Err(io::Error::other(format!("it has more than {max_bytes} bytes")));
    }
    Ok(bytes)
}

pub fn read_file(path: &Path, max_bytes: usize) -> io::Result<Vec<u8>> {
    read(File::open(path)?, max_bytes)
}
