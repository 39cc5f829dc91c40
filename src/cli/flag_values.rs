//! Parsers and defaults for the flag values that several commands share.

use crate::config::units;

pub const DEFAULT_DATA_DIR: &str = "./raudal-data";

/// Parses `--key-separator`. A tab is hard to type, so `\t` stands for one.
pub fn parse_separator(text: &str) -> Result<String, &'static str> {
    match text {
        "" => Err("the separator must not be empty"),
        "\\t" => Ok("\t".to_owned()),
        _ => Ok(text.to_owned()),
    }
}

/// Parses a rate such as `20MiB` or `20MiB/s` into bytes per second.
pub fn parse_rate(text: &str) -> Result<usize, &'static str> {
    let rate = units::size(text.strip_suffix("/s").unwrap_or(text))?;
    if rate == 0 {
        Err("the rate must be above 0")
    } else {
        Ok(rate)
    }
}

/// Parses a group id, whose length must fit the 16-bit length of a string in the protocol.
pub fn parse_group(text: &str) -> Result<String, &'static str> {
    let fits = (1..=i16::MAX as usize).contains(&text.len());
    fits.then(|| text.to_owned())
        .ok_or("a group's name must have from 1 to 32,767 bytes")
}
