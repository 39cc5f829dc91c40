//! Parses lists and pairs from text, and makes text that a client chose safe to print.

use std::fmt::Display;

/// Returns the items of a comma-separated list, trimmed, and without the empty ones.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Splits `KEY=VALUE` at the first equals sign.
pub fn parse_key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or("expected KEY=VALUE")
}

/// Returns `text` with `\uXXXX` escapes in place of control characters, line separators and the characters that change
/// the direction of text. A client could otherwise forge log lines or control a terminal through a name. One line of
/// JSON stays valid JSON with the same meaning.
pub fn printable(text: impl Display) -> String {
    let mut safe = String::new();
    for letter in text.to_string().chars() {
        if letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe += &format!("\\u{:04x}", u32::from(letter));
        } else {
            safe.push(letter);
        }
    }
    safe
}

/// Returns an address without a prefix such as `PLAINTEXT://`.
pub fn without_scheme(address: &str) -> &str {
    address.split_once("://").map_or(address, |(_, bare)| bare)
}
