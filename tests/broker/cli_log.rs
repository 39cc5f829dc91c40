//! `raudal log dump` and `raudal log verify`, on healthy files and on damaged ones.

use std::fs;
use std::path::{Path, PathBuf};

use raudal::protocol::batch::{Compression, Header};
use raudal::protocol::ids::Offset;
use serde_json::{Value, json};

use crate::support::*;

fn log(words: &str, path: &Path) -> Process {
    Process::spawn(raudal().arg("log").args(words.split(' ')).arg(path))
}

fn json_lines(process: &Process) -> Vec<Value> {
    String::from_utf8(process.stdout())
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Returns the file, byte position and offset of each damage that `verify` reports.
#[track_caller]
fn damage(path: &Path) -> Vec<(PathBuf, usize, i64)> {
    let mut process = log("verify --json", path);
    let status = process.wait();
    let mut lines = json_lines(&process);
    assert_eq!(lines.pop().unwrap()["totals"]["damaged"], lines.len());
    assert_eq!(status.code(), Some(i32::from(!lines.is_empty())));
    let place = |found: &Value| {
        let number = |name| found[name].as_i64().unwrap();
        (
            found["file"].as_str().unwrap().into(),
            number("byte") as usize,
            number("offset"),
        )
    };
    lines.iter().map(|line| place(&line["damage"])).collect()
}

/// A stopped node with three segments, each of four batches of two records. Every batch but a segment's first has an
/// index entry.
struct Files {
    node: Node,
    segments: Vec<PathBuf>,
    batch_bytes: usize,
}

impl Files {
    fn new() -> Self {
        let mut node = Node::start(1, &[]);
        let mut partition = node.new_partition(&[("segment.ms", "3500000"), ("index.interval.bytes", "1")]);
        let start_ms = now_ms() - 12_000_000;
        let sent = |index: i64| keyed_batch(Compression::None, start_ms + index * 1_000_000, "a=1 b=2");
        for index in 0..12 {
            partition.append(&sent(index));
        }
        node.stop(Stop::Terminate);
        Self {
            segments: node.files(&partition.topic, 0, ".log"),
            batch_bytes: sent(0).len(),
            node,
        }
    }

    /// Returns the damage that is reported while the file at `path` has the edit that `change` makes.
    #[track_caller]
    fn damage_with(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> Vec<(PathBuf, usize, i64)> {
        let sound = fs::read(path).unwrap();
        let mut spoiled = sound.clone();
        change(&mut spoiled);
        fs::write(path, &spoiled).unwrap();
        let found = damage(&self.node.dir());
        assert!(fs::read(path).unwrap() == spoiled, "verify changed a file");
        fs::write(path, sound).unwrap();
        found
    }
}

/// Writes `batches` as one segment that starts at offset 100.
fn write_segment(dir: &Path, batches: &[Vec<u8>]) -> PathBuf {
    let path = dir.join("00000000000000000100.log");
    let mut next = Offset(100);
    let placed = batches.iter().flat_map(|batch| {
        altered(batch, |header, _| {
            header.base_offset = next;
            next = header.next_offset();
        })
    });
    fs::write(&path, placed.collect::<Vec<_>>()).unwrap();
    path
}

#[test]
fn a_data_directory_a_partition_and_a_segment_are_each_verified() {
    let Files { node, segments, .. } = &Files::new();
    for (path, counts) in [
        (&*node.dir(), "3 segments, 12 batches and 24 records"),
        (
            segments[0].parent().unwrap(),
            "3 segments, 12 batches and 24 records",
        ),
        (&segments[1], "1 segment, 4 batches and 8 records"),
    ] {
        assert_eq!(
            log("verify", path).assert_succeeds(),
            format!("Checked 1 partition, {counts}: no damage.\n")
        );
    }
}

#[test]
fn any_changed_byte_of_a_batch_is_reported_once_with_its_place() {
    let files = Files::new();
    let path = &files.segments[1];
    let size = files.batch_bytes;
    let leader_epoch = 12..16;
    for at in (0..size).filter(|at| !leader_epoch.contains(at)) {
        let found = files.damage_with(path, |bytes| bytes[size + at] ^= 0x41);
        assert_eq!(found, [(path.clone(), size, 10)], "byte {at} of the batch");
    }
}

#[test]
fn damage_after_other_damage_is_found_too() {
    let files = Files::new();
    let path = &files.segments[0];
    let size = files.batch_bytes;
    let found = files.damage_with(path, |bytes| {
        bytes[..size + 30].fill(0xff);
        bytes[4 * size - 1] ^= 1;
    });
    assert_eq!(found, [(path.clone(), 0, 0), (path.clone(), 3 * size, 6)]);
}

#[test]
fn a_cut_batch_a_missing_batch_and_a_missing_segment_are_reported() {
    let files = Files::new();
    let path = &files.segments[1];
    let size = files.batch_bytes;
    let shorter_than_synced = (path.clone(), 0, -1);
    for kept in [1, Header::LEN, size - 1] {
        assert_eq!(
            files.damage_with(path, |bytes| bytes.truncate(3 * size + kept)),
            [shorter_than_synced.clone(), (path.clone(), 3 * size, 14)]
        );
    }
    assert_eq!(
        files.damage_with(path, |bytes| drop(bytes.drain(size..2 * size)))[1],
        (path.clone(), size, 10)
    );
    fs::remove_file(path).unwrap();
    assert_eq!(
        damage(&files.node.dir()),
        [shorter_than_synced, (files.segments[2].clone(), 0, 8)]
    );
}

#[test]
fn a_first_segment_or_a_whole_partition_that_has_vanished_is_reported() {
    let files = Files::new();
    fs::remove_file(&files.segments[0]).unwrap();
    assert_eq!(damage(&files.node.dir()), [(files.segments[0].clone(), 0, -1)]);
    fs::remove_dir_all(files.segments[0].parent().unwrap()).unwrap();
    assert_eq!(damage(&files.node.dir()), [(files.node.dir(), 0, -1)]);
}

#[test]
fn a_wrong_index_entry_is_reported_at_its_place_in_the_index() {
    let files = Files::new();
    for (extension, entry_bytes) in [("index", 8), ("timeindex", 12)] {
        let path = files.segments[1].with_extension(extension);
        for at in entry_bytes..2 * entry_bytes {
            let found = files.damage_with(&path, |bytes| bytes[at] ^= 1);
            assert!(
                matches!(&found[..], [(file, byte, _)] if (file, *byte) == (&path, entry_bytes)),
                "{found:?}"
            );
        }
    }
}

#[test]
fn short_and_missing_indexes_and_drafts_are_no_damage() {
    let files = Files::new();
    fs::remove_file(files.segments[1].with_extension("timeindex")).unwrap();
    fs::write(files.segments[1].with_extension("log.cleaned"), "half a draft").unwrap();
    assert_eq!(
        files.damage_with(&files.segments[1].with_extension("index"), |bytes| bytes
            .truncate(11)),
        []
    );
}

#[test]
fn bad_records_under_a_sound_checksum_are_reported() {
    let changes: [fn(&mut Header, &mut Vec<u8>); 6] = [
        |header, _| header.record_count += 1,
        |header, _| header.last_offset_delta = 0,
        |header, _| header.max_timestamp_ms -= 1,
        |header, _| header.attributes = Compression::Gzip as i16,
        |_, body| body.truncate(3),
        |header, body| (header.record_count, *body) = (4, body.repeat(2)),
    ];
    let dir = temp_dir();
    let sound = keyed_batch(Compression::None, 5, "a=1 b=2");
    for change in changes {
        let path = write_segment(
            dir.path(),
            &[sound.clone(), altered(&sound, change), sound.clone()],
        );
        assert_eq!(damage(&path), [(path, sound.len(), 102)]);
    }
}

#[test]
fn thinned_empty_and_very_large_batches_are_sound() {
    let dir = temp_dir();
    let whole = keyed_batch(Compression::None, 5, "a=1 b=2 c=3 d=4");
    let thinned = altered(&whole, |header, body| {
        (header.record_count, *body) = (
            2,
            body.chunks(body.len() / 4)
                .step_by(2)
                .collect::<Vec<_>>()
                .concat(),
        );
    });
    let empty = altered(&whole, |header, body| {
        *header = Header {
            record_count: 0,
            base_timestamp_ms: -1,
            max_timestamp_ms: -1,
            ..*header
        };
        body.clear();
    });
    let path = write_segment(dir.path(), &[thinned, bulky_batch(3 * MIB), empty]);
    assert!(
        log("verify", &path)
            .assert_succeeds()
            .ends_with("3 batches and 3 records: no damage.\n")
    );
}

#[test]
fn dump_prints_batches_and_on_request_records_in_every_codec() {
    let dir = temp_dir();
    for codec in Compression::ALL {
        let sent = keyed_batch(codec, 5, "ñ=\n b");
        let path = write_segment(dir.path(), std::slice::from_ref(&sent));
        let size = sent.len();
        let brief = format!(
            "{}: {size} bytes from offset 100\n  \
             offsets=100-101 records=2 byte=0 bytes={size} compression={codec} CreateTime=6 epoch=-1\n",
            path.display()
        );
        assert_eq!(log("dump", &path).assert_succeeds(), brief);
        let records = r#"    offset=100 timestamp=5 key="ñ" value="\n" header="word":"ñ=\n" header="null":null
    offset=101 timestamp=6 key="b" value=null header="word":"b" header="null":null
"#;
        assert_eq!(log("dump --records", &path).assert_succeeds(), brief + records);

        let mut process = log("dump --records --json", &path);
        process.assert_succeeds();
        let lines = json_lines(&process);
        assert_eq!(
            lines[0],
            json!({ "segment": { "file": path, "base_offset": 100, "bytes": size } })
        );
        assert_eq!(lines[1]["batch"]["compression"], codec.name());
        assert_eq!(
            (&lines[3]["record"]["offset"], &lines[3]["record"]["key"]),
            (&json!(101), &json!("b"))
        );
    }
}

#[test]
fn dump_goes_on_past_damage_and_fails() {
    let dir = temp_dir();
    let sent = batch(&["a"]);
    let path = write_segment(dir.path(), &[sent.clone(), sent.clone()]);
    let mut bytes = fs::read(&path).unwrap();
    bytes[sent.len() - 1] ^= 1;
    fs::write(&path, bytes).unwrap();
    let mut process = log("dump", &path);
    process.assert_fails_with(&["damage in 1 place"]);
    let text = String::from_utf8(process.stdout()).unwrap();
    assert!(
        text.contains("100.log is damaged at byte 0, offset 100: ") && text.contains("offsets=101-101"),
        "{text}"
    );
}

#[test]
fn a_running_node_makes_verify_refuse_and_dump_warn() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["a"]));
    for path in [node.dir(), node.files(&partition.topic, 0, ".log").remove(0)] {
        log("verify", &path).assert_fails_with(&["a node is running"]);
        let mut dump = log("dump", &path);
        assert!(dump.wait().success() && dump.stderr().starts_with("warning: a node is running"));
    }
}

#[test]
fn a_path_that_holds_no_log_is_refused() {
    let dir = temp_dir();
    log("verify", &dir.path().join("absent")).assert_fails_with(&["absent", "No such file"]);
    fs::write(dir.path().join("server.log"), "text").unwrap();
    for path in [dir.path(), &dir.path().join("server.log")] {
        log("verify", path).assert_fails_with(&["is not a data directory"]);
    }
}
