//! The fuzz targets. `scripts/fuzz` runs them under libFuzzer, and `cargo test` on their seeds and on
//! every input in `fuzz/findings`.
//!
//! A target may refuse any input, and must never panic, hang or allocate out of proportion.

mod batches;
mod cluster;
mod recovery;
mod requests;
mod scram;

use std::time::Duration;

use crate::runtime::env::{Runtime, race};
use crate::testing::sim::{self, Sim};

pub struct Target {
    pub name: &'static str,
    /// Says whether all of the input was accepted.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that are accepted.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 5] = [
    Target { name: "requests", run: requests::run, seeds: requests::seeds },
    Target { name: "batches", run: batches::run, seeds: batches::seeds },
    Target { name: "recovery", run: recovery::run, seeds: recovery::seeds },
    Target { name: "cluster", run: cluster::run, seeds: cluster::seeds },
    Target { name: "scram", run: scram::run, seeds: scram::seeds },
];

/// Stands between an input's files or messages. Unlike a length, it survives an insertion.
const CUT: &[u8] = b"\xf5CUT";

fn parts(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(input);
    std::iter::from_fn(move || {
        let whole = rest?;
        let end = whole.windows(CUT.len()).position(|window| window == CUT);
        rest = end.map(|end| &whole[end + CUT.len()..]);
        Some(&whole[..end.unwrap_or(whole.len())])
    })
}

/// Runs `work` on an empty simulated disk.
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
            let refused: Vec<_> = (0..seeds.len()).filter(|&place| !run(&seeds[place])).collect();
            assert!(!seeds.is_empty() && refused.is_empty(), "{name} refuses its seeds {refused:?}");
        }
    }

    #[test]
    fn no_input_that_was_once_a_finding_panics() {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/findings");
        let mut findings: Vec<_> = dir.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(!findings.is_empty());
        findings.retain(|path| {
            let name = path.file_name().unwrap().to_string_lossy();
            let target =
                TARGETS.iter().find(|target| name.starts_with(target.name)).expect("a target's name");
            catch_unwind(|| (target.run)(&std::fs::read(path).unwrap())).is_err()
        });
        assert!(findings.is_empty(), "{findings:#?}");
    }
}
