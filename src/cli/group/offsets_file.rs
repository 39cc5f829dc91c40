//! Reads and writes a file of saved offsets. Each line is `TOPIC,PARTITION,OFFSET`, as for `kafka-consumer-groups.sh`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use crate::client::PartitionName;
use crate::protocol::ids::Offset;
use crate::util::bounded;

/// Each partition's committed offset, or `None` if it had none.
pub type SavedOffsets = BTreeMap<PartitionName, Option<Offset>>;

const NO_OFFSET: &str = "none";
const HEADER: [&str; 3] = ["topic", "partition", "offset"];
/// The separators with which spreadsheets save a table. No topic's name can contain one.
const SEPARATORS: [char; 3] = [',', ';', '\t'];
const MAX_FILE_BYTES: usize = 256 << 20;

/// Writes a new file and syncs it. An existing file is an error, since it may hold the only way back from an earlier
/// reset.
pub fn write(path: &Path, offsets: &SavedOffsets) -> Result<(), String> {
    let line = |(name, offset): (&PartitionName, &Option<Offset>)| {
        let offset = offset.map_or(NO_OFFSET.to_owned(), |offset| offset.to_string());
        format!("{},{},{offset}\n", name.topic, name.partition)
    };
    let text: String = offsets.iter().map(line).collect();
    File::create_new(path)
        .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
        .map_err(|cause| match cause.kind() {
            ErrorKind::AlreadyExists => format!(
                "{} exists already; remove it, or choose another name",
                path.display()
            ),
            _ => format!("cannot write {}: {cause}", path.display()),
        })
}

pub fn read(path: &Path) -> Result<SavedOffsets, String> {
    let bytes = bounded::read_file(path, MAX_FILE_BYTES)
        .map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    parse(&text).map_err(|problem| format!("{}: {problem}", path.display()))
}

fn parse(text: &str) -> Result<SavedOffsets, String> {
    let mut offsets = SavedOffsets::new();
    let mut columns = [0, 1, 2];
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
        let line = line.trim_matches(is_padding);
        // Some spreadsheets name their separator in a first line, such as `sep=;`.
        if line.is_empty() || line.starts_with('#') || line == "sep=" {
            continue;
        }
        let fields = Vec::from_iter(line.split(SEPARATORS).map(|field| field.trim_matches(is_padding)));
        if fields.len() != HEADER.len() {
            return Err(format!(
                "line {number}: expected TOPIC,PARTITION,OFFSET, not '{line:.100}'"
            ));
        }
        let column_of = |heading| {
            fields
                .iter()
                .position(|field| field.eq_ignore_ascii_case(heading))
        };
        if let [Some(topic), Some(partition), Some(offset)] = HEADER.map(column_of) {
            columns = [topic, partition, offset];
            continue;
        }
        let (name, offset) = parse_row(columns.map(|column| fields[column]))
            .map_err(|problem| format!("line {number}: {problem}"))?;
        if offsets.get(&name).is_some_and(|&earlier| earlier != offset) {
            return Err(format!(
                "line {number}: an earlier line gives {name} another offset"
            ));
        }
        offsets.insert(name, offset);
    }
    if offsets.is_empty() {
        return Err("it holds no offsets".to_owned());
    }
    Ok(offsets)
}

fn is_padding(letter: char) -> bool {
    letter.is_whitespace() || letter == '"' || SEPARATORS.contains(&letter)
}

fn parse_row([topic, partition, offset]: [&str; 3]) -> Result<(PartitionName, Option<Offset>), String> {
    let Ok(partition @ 0..) = partition.parse() else {
        return Err(format!(
            "expected a partition's number in plain digits, not '{partition:.100}'"
        ));
    };
    let offset = match offset.parse() {
        Ok(offset @ 0..) => Some(Offset(offset)),
        _ if offset.eq_ignore_ascii_case(NO_OFFSET) => None,
        _ => {
            return Err(format!(
                "expected an offset in plain digits, or {NO_OFFSET}, not '{offset:.100}'"
            ));
        }
    };
    Ok((PartitionName::new(topic, partition), offset))
}
