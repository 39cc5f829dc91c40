//! Formats counts, sizes, durations and names for messages that people read.

use std::fmt::Display;

/// Returns a number with a noun whose plural just adds an "s", such as "1 topic" or "2 topics".
pub fn count(number: impl Display, noun: &str) -> String {
    count_with_plural(number, noun, &format!("{noun}s"))
}

/// Returns a number with the singular or the plural that is given, such as "1 batch" or "2 batches".
pub fn count_with_plural(number: impl Display, singular: &str, plural: &str) -> String {
    let number = number.to_string();
    let noun = if number == "1" { singular } else { plural };
    format!("{number} {noun}")
}

/// Formats a number of bytes in the largest binary unit that it reaches, such as "512 B" or "1.5 GiB".
pub fn format_size(bytes: f64) -> String {
    let units = [
        (1u64 << 40, "TiB"),
        (1 << 30, "GiB"),
        (1 << 20, "MiB"),
        (1 << 10, "KiB"),
    ];
    match units.into_iter().find(|&(scale, _)| bytes >= scale as f64) {
        Some((scale, unit)) => format!("{:.1} {unit}", bytes / scale as f64),
        None => format!("{bytes:.0} B"),
    }
}

/// Formats a duration in the largest unit of which it has at least two, such as "90 s" or "2.5 hours".
pub fn format_duration(seconds: f64) -> String {
    let units = [(86_400.0, "days"), (3600.0, "hours"), (60.0, "minutes")];
    match units.into_iter().find(|&(scale, _)| seconds >= 2.0 * scale) {
        Some((scale, unit)) => format!("{:.1} {unit}", seconds / scale),
        None => format!("{seconds:.0} s"),
    }
}

/// Lists the first few items and says how many more there are, such as "a, b, c, d, e and 3 more".
pub fn list_briefly(items: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 5;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Returns the closest of the `known` names, if `name` could be a mistyping of it.
pub fn nearest_name<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let max_edits = if name.len() < 10 { 1 } else { 2 };
    known
        .filter(|known| known.len().abs_diff(name.len()) <= max_edits)
        .map(|known| (strsim::osa_distance(name, known), known))
        .min()
        .and_then(|(edits, known)| (edits <= max_edits).then_some(known))
}

/// Quotes a name for use as the last argument of a shell command. Operators paste suggested commands into a shell, and
/// clients choose the names, so a name must not be able to run a command or pass for a flag.
pub fn shell_operand(name: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let end_of_flags = if name.starts_with('-') { "-- " } else { "" };
    if !name.is_empty() && name.bytes().all(is_plain) {
        return format!("{end_of_flags}{name}");
    }
    // Bash and zsh understand `$'...'`. Since every special character in it is a hex escape, it is harmless in any
    // other shell.
    let escape = |byte| {
        if is_plain(byte) {
            char::from(byte).to_string()
        } else {
            format!("\\x{byte:02x}")
        }
    };
    format!(
        "{end_of_flags}$'{}'",
        name.bytes().map(escape).collect::<String>()
    )
}
