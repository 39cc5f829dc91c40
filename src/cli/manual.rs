//! `raudal completions` and `raudal man`, which are both generated from the clap declarations.

use std::io::Write;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::stdout::print;
use super::{Cli, CommandResult};

/// Prints the completion script for `shell`.
pub fn completions(shell: Shell) -> CommandResult {
    // The script goes to a buffer first, because the generator panics on a write error such as a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "raudal", &mut script);
    print(|out| Ok(out.write_all(&script)?))
}

/// Writes a man page for each command into `dir`.
pub fn pages(dir: &Path) -> CommandResult {
    let written = std::fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(Cli::command(), dir));
    Ok(written.map_err(|error| format!("cannot write man pages to {}: {error}", dir.display()))?)
}
