//! The shared library and its header as a C user gets them. It needs `cc` and binutils.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

/// What nccl-tests 2.19 and PyTorch 2.11 import besides the header's functions.
const UNDECLARED: [&str; 4] = [
    "ncclCommQueryProperties",
    "ncclDevCommCreate",
    "ncclDevCommDestroy",
    "ncclTeamLsa",
];

/// Cargo builds it beside this test.
fn library() -> PathBuf {
    std::env::current_exe()
        .unwrap()
        .with_file_name("libnccl.so")
}

/// The standard output and error of a command that must succeed.
#[track_caller]
fn run(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}\n{out}{error}");
    (out, error)
}

#[test]
fn it_exports_all_of_the_header_and_only_nccl_names() {
    let arguments = ["--dynamic", "--defined-only", "--format=just-symbols"];
    let (symbols, _) = run(Command::new("nm").args(arguments).arg(library()));
    let exported: BTreeSet<_> = symbols.lines().collect();
    let strangers: Vec<_> = exported
        .iter()
        .filter(|name| !name.starts_with("nccl"))
        .collect();
    assert_eq!(strangers, Vec::<&&str>::new());

    let lines = include_str!("../include/nccl.h").lines();
    let functions = lines.filter_map(|line| {
        let rest = (line.strip_prefix("ncclResult_t ")).or(line.strip_prefix("const char* "))?;
        Some(rest.split_once('(')?.0)
    });
    let wanted: BTreeSet<_> = functions.chain(UNDECLARED).collect();
    assert!(wanted.contains("ncclAllReduce") && wanted.contains("ncclGetLastError"));
    assert_eq!(&wanted - &exported, BTreeSet::new());
}

#[test]
fn a_c_program_links_and_gets_clean_errors() {
    let folder = tempfile::tempdir().unwrap();
    let client = folder.path().join("client");
    run(Command::new("cc")
        .args(["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"])
        .args(["-Iinclude", "tests/client.c", "-o"])
        .args([&client, &library()]));
    // The program finds it only by its SONAME.
    std::os::unix::fs::symlink(library(), folder.path().join("libnccl.so.2")).unwrap();
    let (dynamic, _) = run(Command::new("readelf").arg("--dynamic").arg(&client));
    assert!(dynamic.contains("[libnccl.so.2]"), "{dynamic}");
    let (_, errors) = run(Command::new(client)
        .env_clear()
        .env("LD_LIBRARY_PATH", folder.path())
        .envs([("CUDA_VISIBLE_DEVICES", ""), ("NCCL_SOCKET_IFNAME", "lo")]));
    assert!(
        errors.contains("ncclCommInitRank: rank 2 is not one of 2 ranks"),
        "{errors}"
    );
}
