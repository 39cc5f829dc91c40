//! Prints the snapshot and the log of the metadata for `raudal log dump`.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::cli::stdout::Stdout;
use crate::cli::text::{joined, write_json, write_line};
use crate::metadata::Record;
use crate::metadata::raft::{
    LOG_FILE, LogEntry, MARK_FILE, METADATA_DIR, SNAPSHOT_FILE, decode_log, decode_snapshot,
};
use crate::protocol::ids::{Offset, RaftId, Uuid};
use crate::tools::inspect::Damage;

/// Returns the metadata files that `path` stands for. It has none unless it is the directory `metadata` or one of them.
pub fn files_at(path: &Path) -> Vec<PathBuf> {
    let is_named = |path: &Path, name: &str| path.file_name() == Some(name.as_ref());
    let names = [SNAPSHOT_FILE, LOG_FILE];
    if path.is_file() && names.iter().any(|name| is_named(path, name)) {
        vec![path.to_owned()]
    } else if path.is_dir() && (is_named(path, METADATA_DIR) || path.join(SNAPSHOT_FILE).is_file()) {
        names.map(|name| path.join(name)).into()
    } else {
        Vec::new()
    }
}

pub struct MetadataPrinter<'a> {
    json: bool,
    out: &'a mut Stdout,
    /// The names of the topics whose creation has been printed. The other records give only a topic's id.
    topic_names: BTreeMap<Uuid, String>,
}

impl<'a> MetadataPrinter<'a> {
    pub fn new(json: bool, out: &'a mut Stdout) -> Self {
        Self {
            json,
            out,
            topic_names: BTreeMap::new(),
        }
    }

    /// Prints as much of a file as can be read, and returns its damage.
    pub fn write_file(&mut self, path: &Path) -> io::Result<Option<Damage>> {
        let damage = |byte, problem| Damage {
            path: path.to_owned(),
            byte,
            offset: Offset::NONE,
            problem,
        };
        // The mark is read first, because a running node extends the log before it moves the mark.
        let mark = fs::read(path.with_file_name(MARK_FILE)).unwrap_or_default();
        let bytes = match fs::read(path) {
            Ok(bytes) => bytes,
            Err(error) => return Ok(Some(damage(0, format!("it cannot be read: {error}")))),
        };
        if path.ends_with(SNAPSHOT_FILE) {
            return Ok(self
                .write_snapshot(path, &bytes)?
                .map(|problem| damage(0, problem)));
        }
        let log = decode_log(&bytes, &mark);
        let fields = json!({ "file": path.to_string_lossy(), "bytes": bytes.len() });
        self.write(
            format!("{}: {} bytes", path.display(), bytes.len()),
            "log",
            fields,
        )?;
        log.entries.iter().try_for_each(|entry| self.write_entry(entry))?;
        Ok(log.damage.map(|problem| damage(log.valid_bytes, problem)))
    }

    /// Prints a snapshot, or returns why it cannot be decoded.
    fn write_snapshot(&mut self, path: &Path, bytes: &[u8]) -> io::Result<Option<String>> {
        let snapshot = match decode_snapshot(bytes) {
            Ok(snapshot) => snapshot,
            Err(error) => return Ok(Some(error.to_string())),
        };
        let (index, term) = (snapshot.index, snapshot.term);
        let nodes = |ids: &[RaftId]| Vec::from_iter(ids.iter().map(|id| id.node().0));
        let (voters, learners) = (nodes(&snapshot.voters), nodes(&snapshot.learners));
        let text = format!(
            "{}: up to entry={index} term={term} voters={} learners={}",
            path.display(),
            joined(&voters, ","),
            joined(&learners, ",")
        );
        let file = path.to_string_lossy();
        let fields =
            json!({ "file": file, "index": index, "term": term, "voters": voters, "learners": learners });
        self.write(text, "snapshot", fields)?;
        (snapshot.records.iter()).try_for_each(|record| self.write_record(record))?;
        Ok(None)
    }

    fn write_entry(&mut self, entry: &LogEntry) -> io::Result<()> {
        let (index, term) = (entry.index, entry.term);
        let mut text = format!("  entry={index} term={term} committed={}", entry.is_committed);
        let mut fields = json!({ "index": index, "term": term, "committed": entry.is_committed });
        if let Some(change) = entry.membership {
            let (node, role) = (change.raft_id.node().0, change.role().unwrap_or("removed"));
            text += &format!(" node={node} role={role}");
            fields["membership"] = json!({ "node": node, "role": role });
        }
        self.write(text, "entry", fields)?;
        entry
            .records
            .iter()
            .try_for_each(|record| self.write_record(record))
    }

    /// Prints a record in its debugging form, which covers every field and hides those of the type `Secret`.
    fn write_record(&mut self, record: &Record) -> io::Result<()> {
        let topic_id = match record {
            Record::TopicCreation(creation) => {
                self.topic_names.insert(creation.id, creation.name.clone());
                Some(creation.id)
            }
            Record::TopicDeletion(deletion) => Some(deletion.id),
            Record::TopicOverrides(overrides) => Some(overrides.id),
            Record::TopicRestore(restore) => Some(restore.id),
            Record::PartitionChange(change) => Some(change.topic_id),
            _ => None,
        };
        let topic = topic_id.and_then(|id| self.topic_names.get(&id));
        // The form is `Kind(Kind { fields })`.
        let debug = format!("{record:?}");
        let (kind, rest) = debug.split_once('(').unwrap_or_default();
        let values = rest.strip_prefix(kind).and_then(|rest| rest.strip_suffix(')'));
        let values = values.unwrap_or(rest).trim_start();
        let of_topic = topic.map(|name| format!(" topic={name}")).unwrap_or_default();
        let fields = json!({ "kind": kind, "topic": topic, "fields": values });
        self.write(format!("    {kind}{of_topic} {values}"), "record", fields)
    }

    /// Writes one line, which is `text`, or in JSON an object that holds `fields` under `key`.
    fn write(&mut self, text: String, key: &str, fields: serde_json::Value) -> io::Result<()> {
        match self.json {
            true => write_json(&json!({ key: fields }), self.out),
            false => write_line(text, self.out),
        }
    }
}
