//! The `oxccl` command. Its layers are `cli` and `launch`, then `harness`, `output` and `commands`.
//! Each imports only earlier layers. It is a library so that the Python module can carry it.

// The report's `config` is one `json!` object.
#![recursion_limit = "256"]

/// `println!` that returns its failure, since a closed pipe is no reason to panic. Of several
/// processes only the first prints.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        match $crate::launch::is_leader() {
            true => writeln!(std::io::stdout(), $($text)*),
            false => Ok(()),
        }
    }};
}

/// `eprintln!` that cannot panic or command a terminal. It makes one write, so that the lines of
/// several processes do not mix.
macro_rules! warn {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        let text = format!($($text)*);
        let lines = text.lines().map(|line| oxccl::algorithms::printable(line) + "\n");
        let _ = std::io::stderr().write_all(String::from_iter(lines).as_bytes());
    }};
}

mod cli;
mod commands;
mod harness;
mod launch;
mod output;

use std::sync::atomic::Ordering;
use std::{env, io};

use clap::Parser;

pub use self::cli::parse::{named, size};
use self::cli::{Status, lenient};
use self::commands::Command;
pub use self::commands::page;
use self::harness::nccl;
pub use self::launch::Invocation;
use self::launch::Launched;

/// Runs the command and ends the process, which must have no other thread yet.
pub fn main(invocation: Invocation) -> ! {
    let invocation = invocation.install();
    let launched = Launched::from_env();
    let is_follower = matches!(launched, Ok(Some(Launched { rank: 1.., .. })));
    lenient::IS_QUIET.store(is_follower, Ordering::Relaxed);
    let command = Command::parse_from(invocation.arguments());
    // Ranks that share a GPU must not queue behind each other. The driver reads this variable
    // only once. A launched process asks for fewer queues, when it knows its ranks.
    let is_alone = matches!(launched, Ok(None));
    let has_ranks = is_alone && !matches!(command, Command::Run(_));
    if has_ranks && env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    }
    let status = command.run().unwrap_or_else(|error| {
        let reader_left = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        if !reader_left {
            warn!("error: {error:#}");
        }
        Status::Failure
    });
    if matches!(command, Command::Compare(_)) {
        nccl::exit(status as i32);
    }
    std::process::exit(status as i32);
}
