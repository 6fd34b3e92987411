//! `oxccl._native`, which the Python files of the package wrap. `oxccl/_native.pyi` has its types.
//!
//! It carries the command too, but not NCCL's interface, so it can share a process with NCCL.
#![cfg(feature = "module")]

mod analysis;
mod builder;
mod detached;
mod norm;
mod rank;
mod schedule;
mod timeouts;
mod watchdog;

use std::path::PathBuf;

use pyo3::prelude::*;

/// Runs the command, and ends the process.
#[pyfunction]
fn command(interpreter_words: usize, library: PathBuf) {
    oxccl_cli::main(oxccl_cli::Invocation {
        interpreter_words,
        library: Some(library),
    })
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::analysis::{numerics, simulate, synthesize};
    #[pymodule_export]
    use crate::builder::Builder;
    #[pymodule_export]
    use crate::command;
    #[pymodule_export]
    use crate::rank::{Rank, Settings};
    #[pymodule_export]
    use crate::schedule::{Page, Verified, bytes_of, generate, load, load_bytes};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
