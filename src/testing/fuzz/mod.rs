//! Lists the fuzz targets. A target may reject any input, but it must never panic, hang or allocate far more than the
//! input's size warrants.

mod backup;
mod batches;
mod cluster;
mod journal;
mod recovery;
mod remote;
mod requests;
mod scram;
mod share_state;
mod tokens;

use std::time::Duration;

use crate::protocol::wire::Wire;
use crate::runtime::env::{Runtime, race};
use crate::storage::stored::{Magic, encode, encode_checksummed};
use crate::testing::sim::{self, Sim};

pub struct Target {
    pub name: &'static str,
    /// Runs one input, and returns whether all of it was accepted.
    pub run: fn(&[u8]) -> bool,
    /// Returns valid inputs for the fuzzer to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 10] = [
    Target {
        name: "requests",
        run: requests::run,
        seeds: requests::seeds,
    },
    Target {
        name: "batches",
        run: batches::run,
        seeds: batches::seeds,
    },
    Target {
        name: "recovery",
        run: recovery::run,
        seeds: recovery::seeds,
    },
    Target {
        name: "journal",
        run: journal::run,
        seeds: journal::seeds,
    },
    Target {
        name: "cluster",
        run: cluster::run,
        seeds: cluster::seeds,
    },
    Target {
        name: "remote",
        run: remote::run,
        seeds: remote::seeds,
    },
    Target {
        name: "backup",
        run: backup::run,
        seeds: backup::seeds,
    },
    Target {
        name: "scram",
        run: scram::run,
        seeds: scram::seeds,
    },
    Target {
        name: "share_state",
        run: share_state::run,
        seeds: share_state::seeds,
    },
    Target {
        name: "tokens",
        run: tokens::run,
        seeds: tokens::seeds,
    },
];

/// The separator between the files or messages of one input. Unlike a length prefix, it stays valid when the fuzzer
/// inserts bytes.
const SEPARATOR: &[u8] = b"\xf5CUT";

/// Splits an input at each [`SEPARATOR`].
fn parts(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(input);
    std::iter::from_fn(move || {
        let whole = rest?;
        let end = whole
            .windows(SEPARATOR.len())
            .position(|window| window == SEPARATOR);
        rest = end.map(|end| &whole[end + SEPARATOR.len()..]);
        Some(&whole[..end.unwrap_or(whole.len())])
    })
}

/// Returns `value` as the content of a checksummed file.
fn encoded(value: &impl Wire) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode(value, &mut bytes);
    bytes
}

/// Returns a checksummed file with this content, which need not be a valid encoding.
fn checksummed(magic: Magic, content: &[u8]) -> Vec<u8> {
    let mut bytes = encode_checksummed(magic, &());
    bytes.truncate(bytes.len() - size_of::<u32>());
    bytes.extend(content);
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

/// Runs `work` on an empty simulated disk. Panics if it has not ended after 30 simulated seconds.
fn simulate<T>(work: impl Future<Output = T>) -> T {
    sim::reset(0);
    sim::run(race(work, Sim::sleep(Duration::from_secs(30)))).expect("the work never ends")
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;
    use std::path::Path;

    use super::*;

    #[test]
    fn every_seed_is_accepted() {
        for Target { name, run, seeds } in TARGETS {
            let seeds = seeds();
            let refused: Vec<_> = (0..seeds.len()).filter(|&index| !run(&seeds[index])).collect();
            assert!(
                !seeds.is_empty() && refused.is_empty(),
                "{name} refuses its seeds {refused:?}"
            );
        }
    }

    #[test]
    fn no_input_that_was_once_a_finding_panics() {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/findings");
        let mut findings: Vec<_> = dir
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect();
        assert!(!findings.is_empty());
        findings.retain(|path| {
            let name = path.file_name().unwrap().to_string_lossy();
            let target = TARGETS
                .iter()
                .find(|target| name.starts_with(target.name))
                .expect("a target's name");
            catch_unwind(|| (target.run)(&std::fs::read(path).unwrap())).is_err()
        });
        assert!(findings.is_empty(), "{findings:#?}");
    }
}
