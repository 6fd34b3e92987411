//! How the command was started: as a program, or by the script that its wheel installs.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::{env, io};

static CURRENT: OnceLock<Invocation> = OnceLock::new();

/// How the command was started. The default is as a program of its own.
#[derive(Default)]
pub struct Invocation {
    /// How many words of the process's command line are an interpreter and its options.
    pub interpreter_words: usize,
    /// The `libnccl.so` that came with the command, unless that lies beside it.
    pub library: Option<PathBuf>,
}

impl Invocation {
    pub(crate) fn install(self) -> &'static Self {
        CURRENT.get_or_init(|| self)
    }

    pub(crate) fn current() -> &'static Self {
        CURRENT.get_or_init(Self::default)
    }

    /// The command's name and its arguments.
    pub(crate) fn arguments(&self) -> impl Iterator<Item = OsString> + use<> {
        env::args_os().skip(self.interpreter_words)
    }

    /// Starts the command once more, with no arguments yet.
    pub(crate) fn again(&self) -> io::Result<Command> {
        let mut words = env::args_os().take(self.interpreter_words + 1);
        // A virtual environment's interpreter is a link, and finds its packages by that link's path.
        let mut command = match words.next().filter(|_| self.interpreter_words > 0) {
            Some(interpreter) => Command::new(interpreter),
            None => Command::new(env::current_exe()?),
        };
        command.args(words);
        Ok(command)
    }
}
