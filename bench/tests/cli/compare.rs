//! What `compare` says where it cannot run.

use crate::Shell;

#[test]
fn it_names_all_that_is_missing_and_how_to_get_it() {
    let shell = Shell::new();
    for words in [
        "needs an NVIDIA GPU",
        "needs stock NCCL",
        "absent.so",
        "pip install",
    ] {
        shell.fails("compare all_reduce -g 2 --nccl absent.so", 1, words);
    }
    shell.fails("compare all_reduce --nccl swap.xml", 1, "needs stock NCCL");
    shell.fails("compare all_reduce --nccl .", 1, "libnccl.so.2");
}

#[test]
fn it_refuses_what_nccl_cannot_do() {
    let shell = Shell::new();
    shell.fails("compare all_reduce --backend host", 1, "only on GPUs");
    shell.fails("compare custom --schedule accumulate.xml", 1, "custom");
}
