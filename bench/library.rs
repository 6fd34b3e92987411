//! `libnccl.so` under a name that `cargo install` installs, for `oxccl run`. It cannot be run.
//!
//! This file must hold no code, since code that is compiled for a program does not suit a library.
#![no_main]

use libnccl as _;
