//! Parses sizes and durations that have a unit, such as `1GiB` and `7d`.

use std::time::Duration;

/// Parses a number followed by a unit, and returns the number times that unit's scale in `units`. Returns `None` if the
/// text is malformed, or if the result is negative or above `limit`.
fn parse_quantity(text: &str, units: &[(&str, f64)], limit: f64) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (_, scale) = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit))?;
    let value = number.trim().parse::<f64>().ok()? * scale;
    (0.0..=limit).contains(&value).then_some(value.round() as u64)
}

/// Parses a size into bytes. A number without a unit is in bytes.
pub fn size(text: &str) -> Result<usize, &'static str> {
    let decimal = [
        ("", 1.0),
        ("B", 1.0),
        ("KB", 1e3),
        ("MB", 1e6),
        ("GB", 1e9),
        ("TB", 1e12),
    ];
    let binary = [("KiB", 1), ("MiB", 2), ("GiB", 3), ("TiB", 4)].map(|(name, n)| (name, 1024f64.powi(n)));
    let bytes = parse_quantity(text, &[&decimal[..], &binary].concat(), 1e15);
    bytes
        .map(|bytes| bytes as usize)
        .ok_or("expected a size such as 100, 1KB, 16KiB or 2GiB")
}

/// Parses a duration. A number without a unit is in seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    // A capital M may well mean months. Taking it for minutes in a retention would delete nearly every record.
    if text.ends_with('M') {
        return Err("expected m for minutes, or days in place of months, such as 30d");
    }
    let spellings: [(&[&str], f64); 7] = [
        (&["us"], 1e3),
        (&["ms"], 1e6),
        (&["", "s", "second", "seconds"], 1e9),
        (&["m", "min", "minute", "minutes"], 60e9),
        (&["h", "hour", "hours"], 3600e9),
        (&["d", "day", "days"], 86400e9),
        (&["w", "week", "weeks"], 7.0 * 86400e9),
    ];
    let units: Vec<_> = spellings
        .into_iter()
        .flat_map(|(names, scale)| names.iter().map(move |&name| (name, scale)))
        .collect();
    let nanos = parse_quantity(text, &units, 4e18);
    nanos
        .map(Duration::from_nanos)
        .ok_or("expected a time such as 500ms, 10s, 2m, 12h or 7d")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_times_take_units_and_refuse_nonsense() {
        assert_eq!(
            [size("100"), size("1KB"), size("1.5kib")],
            [Ok(100), Ok(1000), Ok(1536)]
        );
        assert_eq!(size("2 TiB"), Ok(2 << 40));
        assert_eq!(duration("0.25"), Ok(Duration::from_millis(250)));
        assert_eq!(duration("50us"), Ok(Duration::from_micros(50)));
        assert_eq!(duration("36500d"), Ok(Duration::from_secs(36_500 * 86_400)));
        assert_eq!(duration("2w"), duration("14 days"));
        for bad in ["", "1M", "-1", "NaN", "1x", "s", "99999999999999999999"] {
            assert!(size(bad).is_err() && duration(bad).is_err(), "{bad}");
        }
    }
}
