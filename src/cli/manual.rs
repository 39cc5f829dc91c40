//! `raudal completions` and `raudal man`: both come from the declarations that the parser uses.

use std::io::Write;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::records::print;
use super::{Cli, Outcome};

pub fn completions(shell: Shell) -> Outcome {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "raudal", &mut script);
    print(|out| Ok(out.write_all(&script)?))
}

pub fn pages(dir: &Path) -> Outcome {
    let written = std::fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(Cli::command(), dir));
    Ok(written.map_err(|error| format!("cannot write man pages to {}: {error}", dir.display()))?)
}
