//! The `oxccl` command as a program of its own.

fn main() {
    oxccl_cli::main(oxccl_cli::Invocation::default())
}
