//! Splits the input into lines. It also reports when the input pauses, so that the lines read so far can be
//! sent without waiting for more.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The longest line that is accepted. Without a limit, input that has no line ends would fill the memory.
const MAX_LINE_BYTES: usize = 64 << 20;
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";
const UTF16_BOMS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

/// The next event on the input.
pub enum Input {
    /// A line without its line end. Lines are numbered from 1.
    Line {
        number: u64,
        bytes: Vec<u8>,
    },
    /// No input is ready, so the next call may block.
    Pause,
    End,
}

/// Reads lines from a file, a pipe or a terminal.
pub struct Lines {
    input: BufReader<File>,
    /// Whether a byte order mark and the CR of each CRLF are kept.
    raw: bool,
    /// The part of the current line that has been read so far.
    partial: Vec<u8>,
    /// The number of the current line.
    number: u64,
    /// Whether the last call returned [`Input::Pause`]. The next call then blocks, and does not report the
    /// pause again.
    paused: bool,
    ended: bool,
}

impl Lines {
    /// Reads from a duplicate of the file descriptor, and not through `io::Stdin`, because `poll` cannot see
    /// the bytes in that type's buffer.
    pub fn new(input: impl AsFd, raw: bool) -> std::io::Result<Self> {
        let input = BufReader::with_capacity(1 << 16, input.as_fd().try_clone_to_owned()?.into());
        Ok(Self {
            input,
            raw,
            partial: Vec::new(),
            number: 1,
            paused: false,
            ended: false,
        })
    }

    /// Returns the next line, or reports a pause or the end of the input.
    pub fn next(&mut self) -> Result<Input, String> {
        while !self.ended && !self.partial.ends_with(b"\n") {
            self.paused = !self.paused && self.would_block();
            if self.paused {
                return Ok(Input::Pause);
            }
            self.read_some()
                .map_err(|cause| format!("cannot read line {}: {cause}", self.number))?;
        }
        let mut line = std::mem::take(&mut self.partial);
        if !self.raw && self.number == 1 {
            if UTF16_BOMS.iter().any(|mark| line.starts_with(mark)) {
                return Err(
                    "line 1 starts with a UTF-16 byte order mark: convert the input with \
                            `iconv -f UTF-16 -t UTF-8`, or pass --raw"
                        .to_owned(),
                );
            }
            if line.starts_with(UTF8_BOM) {
                line.drain(..UTF8_BOM.len());
            }
        }
        if line.is_empty() {
            return Ok(Input::End);
        }
        if line.pop_if(|byte| *byte == b'\n').is_some() && !self.raw {
            line.pop_if(|byte| *byte == b'\r');
        }
        self.number += 1;
        Ok(Input::Line {
            number: self.number - 1,
            bytes: line,
        })
    }

    /// Returns whether a read would block.
    fn would_block(&self) -> bool {
        let mut input = [PollFd::new(self.input.get_ref(), PollFlags::IN)];
        self.input.buffer().is_empty() && poll(&mut input, Some(&Timespec::default())) != Ok(1)
    }

    /// Extends the current line, with at most one read from the input.
    fn read_some(&mut self) -> std::io::Result<()> {
        let available = self.input.fill_buf()?.len();
        self.ended = available == 0;
        (&mut self.input)
            .take(available as u64)
            .read_until(b'\n', &mut self.partial)?;
        if self.partial.len() > MAX_LINE_BYTES {
            return Err(std::io::Error::other(format!(
                "it is longer than {} MiB",
                MAX_LINE_BYTES >> 20
            )));
        }
        Ok(())
    }
}
