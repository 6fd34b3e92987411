//! `run`, with stand-ins for the library. It needs `cc`.

use std::process::Command;

use crate::{Outcome, Shell};

fn build(shell: &Shell, library: &str, function: &str) {
    shell.write("library.c", &format!("void {function}(void) {{}}"));
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-o", library, "library.c"]);
    Outcome::of(compiler.current_dir(&shell.folder)).success();
}

#[test]
fn the_program_gets_the_preload_and_no_other_variable_and_gives_its_status() {
    let shell = Shell::new().with("LD_PRELOAD", "libm.so.6");
    build(&shell, "ours.so", "ncclOxcclVersion");
    let path = shell.path("ours.so").canonicalize().unwrap();
    assert_eq!(
        shell.ok("run --library ours.so -- /usr/bin/env -u CUDA_VISIBLE_DEVICES"),
        format!("LD_PRELOAD={}:libm.so.6\n", path.display())
    );
    shell.write("fail.sh", "exit 9");
    assert_eq!(
        shell.run("run --library ours.so /bin/sh -e fail.sh").status,
        9
    );
    shell.fails("compare all_reduce --nccl ours.so", 1, "oxccl's own");
    shell.fails(
        "run --library ours.so -- ./absent",
        1,
        "cannot run ./absent",
    );
}

#[test]
fn a_missing_or_foreign_library_is_refused_with_advice() {
    let shell = Shell::new();
    build(&shell, "stock.so", "ncclGetVersion");
    shell.fails("run --library stock.so -- /bin/true", 1, "not oxccl's");
    shell.fails(
        "run --library absent.so -- /bin/true",
        1,
        "cargo build --release",
    );
}

#[test]
fn the_library_that_cargo_installs_serves_a_program_that_was_built_for_nccl() {
    let shell = Shell::new();
    shell.write("stock.c", "int ncclGetVersion(int *to) { return *to = 7; }");
    shell.write(
        "client.c",
        "#include <dlfcn.h>\n#include <stdio.h>\nint ncclGetVersion(int *);\n\
         int main(void) { int version; ncclGetVersion(&version);\n\
         void *named = dlopen(\"libnccl.so.2\", RTLD_NOW);\n\
         printf(\"%d %d\", version, named && dlsym(named, \"pncclSend\")); }",
    );
    for words in [
        "-shared -Wl,-soname,libnccl.so.2 -o libnccl.so.2 stock.c",
        "-o client client.c libnccl.so.2 -ldl -Wl,-rpath,$ORIGIN",
    ] {
        let mut compiler = Command::new("cc");
        Outcome::of(compiler.args(words.split(' ')).current_dir(&shell.folder)).success();
    }
    assert_eq!(shell.ok("run -- ./client"), "23207 1");
}
