//! Prints lines, tables and JSON with control characters escaped. Other clients choose the names of groups
//! and the like, and such a name must not be able to send commands to the terminal.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

pub use crate::util::text::printable;

/// Writes one line, with its control characters escaped.
pub fn write_line(line: impl Display, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{}", printable(line))
}

/// Writes `value` as one line of JSON. JSON's own escaping misses some characters that a terminal acts on,
/// such as DEL, so those are escaped too.
pub fn write_json(value: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    struct Printable;

    impl serde_json::ser::Formatter for Printable {
        fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
            if text.is_ascii() && !text.contains('\x7f') {
                return out.write_all(text.as_bytes());
            }
            out.write_all(printable(text).as_bytes())
        }
    }

    value.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, Printable))?;
    writeln!(out)
}

/// Returns the text of a table cell, which is a dash for a missing or empty value.
pub fn cell(value: Option<impl Display>) -> String {
    value
        .map(|value| value.to_string())
        .filter(|text| !text.is_empty())
        .unwrap_or("-".to_owned())
}

/// Joins the items into one string, with `separator` between them.
pub fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(separator)
}

/// Writes a table with a row of headings and left-aligned columns.
pub fn write_table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    out: &mut impl Write,
) -> io::Result<()> {
    let rows: Vec<_> = [headings.map(String::from)]
        .into_iter()
        .chain(rows.map(|row| row.map(printable)))
        .collect();
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        // The padding is built by hand, because a formatting width cannot exceed 65,535 and an escaped name
        // can.
        let pad = |(cell, width): (&String, usize)| cell.clone() + &" ".repeat(width - cell.chars().count());
        writeln!(
            out,
            "{}",
            joined(row.iter().zip(widths).map(pad), "  ").trim_end()
        )
    })
}
