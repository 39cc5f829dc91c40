//! Makes text that a client chose safe to show.

use std::fmt::Display;

/// Escapes control characters, and those that reorder text. JSON stays JSON, with the same meaning.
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
