//! The bytes of a document, within the limits and with a count of lines.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};

use super::ReadError;
use crate::ir::{Verdict, limits};

/// How long a named pipe may stay without a writer.
const WRITER_WAIT_MS: u16 = 2000;

/// Opens a file or a pipe. A plain `open` would wait forever for a pipe's writer.
pub fn open(path: &Path) -> Result<File, ReadError> {
    let open = || {
        let file = (File::options().read(true))
            .custom_flags(OFlag::O_NONBLOCK.bits())
            .open(path)?;
        check_length(file.metadata()?.len())?;
        // However the wait ends, a read then blocks only if there is a writer.
        let readable = PollFd::new(file.as_fd(), PollFlags::POLLIN);
        poll(&mut [readable], WRITER_WAIT_MS).ok();
        fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
        Ok(file)
    };
    open().map_err(|error| unreadable(&error))
}

pub fn unreadable(error: &io::Error) -> ReadError {
    let mut refused = ReadError::malformed(0, format!("cannot read the file: {error}"));
    // The other errors are our own, about what the file holds.
    if error.raw_os_error().is_some() {
        refused.verdict = Verdict::Unreadable;
    }
    refused
}

fn check_length(bytes: u64) -> io::Result<()> {
    if bytes > limits::FILE_BYTES {
        let limit = limits::FILE_BYTES >> 30;
        return Err(io::Error::other(format!("it is larger than {limit} GiB")));
    }
    Ok(())
}

pub struct XmlBytes<'a> {
    bytes: BufReader<&'a mut dyn Read>,
    pub consumed: u64,
    /// Where the piece that the parser is gathering starts.
    piece: u64,
    line: u32,
    pub has_ended: bool,
}

impl<'a> XmlBytes<'a> {
    pub fn new(bytes: &'a mut dyn Read) -> Self {
        Self {
            bytes: BufReader::with_capacity(1 << 16, bytes),
            consumed: 0,
            piece: 0,
            line: 1,
            has_ended: false,
        }
    }

    /// Marks the start of a tag, a comment or some text, and gives its line.
    pub fn start_piece(&mut self) -> u32 {
        self.piece = self.consumed;
        self.line
    }
}

impl BufRead for XmlBytes<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        // A pipe or a device has no length to ask for.
        check_length(self.consumed)?;
        if self.consumed - self.piece > limits::PIECE_BYTES {
            let limit = limits::PIECE_BYTES >> 20;
            let text = format!("a tag, a comment or some text in it is longer than {limit} MiB");
            return Err(io::Error::other(text));
        }
        let available = self.bytes.fill_buf()?;
        self.has_ended = available.is_empty();
        Ok(available)
    }

    fn consume(&mut self, amount: usize) {
        self.line = self
            .line
            .saturating_add(line_breaks(&self.bytes.buffer()[..amount]));
        self.consumed += amount as u64;
        self.bytes.consume(amount);
    }
}

impl Read for XmlBytes<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let amount = self.fill_buf()?.read(into)?;
        self.consume(amount);
        Ok(amount)
    }
}

pub fn line_breaks(bytes: &[u8]) -> u32 {
    memchr::memchr_iter(b'\n', bytes).count() as u32
}
