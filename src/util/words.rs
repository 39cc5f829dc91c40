//! Figures and names as a finding words them.

use std::fmt::Display;

/// A number with its noun, such as "1 topic" or "2 topics".
pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

pub fn size(bytes: f64) -> String {
    let units = [(1u64 << 40, "TiB"), (1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
    match units.into_iter().find(|&(scale, _)| bytes >= scale as f64) {
        Some((scale, unit)) => format!("{:.1} {unit}", bytes / scale as f64),
        None => format!("{bytes:.0} B"),
    }
}

pub fn span(seconds: f64) -> String {
    let units = [(86_400.0, "days"), (3600.0, "hours"), (60.0, "minutes")];
    match units.into_iter().find(|&(scale, _)| seconds >= 2.0 * scale) {
        Some((scale, unit)) => format!("{:.1} {unit}", seconds / scale),
        None => format!("{seconds:.0} s"),
    }
}

/// The first few items, and how many more there are.
pub fn some(items: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 5;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A name as the last argument of a command. Operators paste remedies into a shell, and clients choose names.
pub fn operand(name: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let end_of_flags = if name.starts_with('-') { "-- " } else { "" };
    if !name.is_empty() && name.bytes().all(is_plain) {
        return format!("{end_of_flags}{name}");
    }
    // Bash and zsh read this form. With nothing but escapes in it, it is harmless in any other shell.
    let escape = |byte| if is_plain(byte) { char::from(byte).to_string() } else { format!("\\x{byte:02x}") };
    format!("{end_of_flags}$'{}'", name.bytes().map(escape).collect::<String>())
}

/// A number with its noun, such as "1 batch" or "2 batches".
pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
