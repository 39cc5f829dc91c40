//! Reads a password from a file, a pipe or the terminal. A password is never a command-line argument, because other
//! users can see arguments in the list of processes.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use crate::util::bounded;
use crate::util::text::printable;

const MAX_INPUT_BYTES: usize = 1024;

/// Reads a password from `file`. Without a file it reads standard input, and prompts if that is a terminal.
pub fn read(file: Option<&Path>, user: &str) -> Result<String, String> {
    let password = match file {
        Some(path) => (File::open(path).and_then(read_single_line))
            .map_err(|error| format!("cannot read the password from {}: {error}", path.display()))?,
        None if io::stdin().is_terminal() => prompt_twice(user)?,
        None => read_single_line(io::stdin())
            .map_err(|error| format!("cannot read the password from standard input: {error}"))?,
    };
    if password.is_empty() || password.contains('\0') {
        return Err("the password must not be empty or hold a NUL".to_owned());
    }
    Ok(password)
}

/// Reads an input that must consist of one line. A byte order mark and trailing line ends are removed, and
/// spaces are kept.
pub fn read_single_line(input: impl Read) -> io::Result<String> {
    let bytes = bounded::read(input, MAX_INPUT_BYTES)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let line = text.trim_end_matches(['\r', '\n']);
    if is_malformed {
        Err(io::Error::other("it is not UTF-8"))
    } else if line.contains(['\r', '\n']) {
        Err(io::Error::other("it has more than one line"))
    } else {
        Ok(line.to_owned())
    }
}

/// Prompts for a new password twice, to catch a typing mistake.
fn prompt_twice(user: &str) -> Result<String, String> {
    let ask = |prompt: String| {
        rpassword::prompt_password(prompt).map_err(|error| format!("cannot ask for the password: {error}"))
    };
    let password = ask(format!("New password of {}: ", printable(user)))?;
    if password != ask("Once more: ".to_owned())? {
        return Err("the two passwords differ".to_owned());
    }
    Ok(password)
}
