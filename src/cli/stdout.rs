//! Buffered standard output for the commands, on which a closed pipe is not an error.

use std::io::{self, BufWriter, ErrorKind, StdoutLock, Write};

use super::CommandResult;

pub type Stdout = BufWriter<StdoutLock<'static>>;

/// Runs `print` on buffered standard output, and flushes it. A closed pipe, as after `| head`, is not an
/// error. Any other `io::Error` from `print` is reported as a failure to write.
pub fn print(print: impl FnOnce(&mut Stdout) -> CommandResult) -> CommandResult {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let printed = print(&mut out);
    let flushed = out.flush();
    let Err(error) = printed.and(flushed.map_err(Into::into)) else {
        return Ok(());
    };
    match error.downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        Some(cause) => Err(format!("cannot write to standard output: {cause}").into()),
        None => Err(error),
    }
}
