//! The shared library and its header as a C user gets them. It needs `cc` and binutils.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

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

fn exported() -> BTreeSet<String> {
    let arguments = ["--dynamic", "--defined-only", "--format=just-symbols"];
    let (symbols, _) = run(Command::new("nm").args(arguments).arg(library()));
    symbols.lines().map(String::from).collect()
}

fn declared() -> BTreeSet<String> {
    let lines = include_str!("../include/nccl.h").lines();
    let functions = lines.filter_map(|line| {
        let rest = (line.strip_prefix("ncclResult_t ")).or(line.strip_prefix("const char* "))?;
        Some(rest.split_once('(')?.0.into())
    });
    functions.collect()
}

/// Builds and runs a C program that must succeed, and gives its standard error.
fn run_c(source: &Path) -> String {
    let folder = tempfile::tempdir().unwrap();
    let client = folder.path().join("client");
    run(Command::new("cc")
        .args([
            "-std=c11",
            "-Wall",
            "-Wextra",
            "-Wpedantic",
            "-Werror",
            "-Iinclude",
            "-o",
        ])
        .args([&client, source, &library()]));
    // The program finds it only by its SONAME.
    std::os::unix::fs::symlink(library(), folder.path().join("libnccl.so.2")).unwrap();
    let (dynamic, _) = run(Command::new("readelf").arg("--dynamic").arg(&client));
    assert!(dynamic.contains("[libnccl.so.2]"), "{dynamic}");
    let (_, errors) = run(Command::new(client)
        .env_clear()
        .env("LD_LIBRARY_PATH", folder.path())
        .envs([("CUDA_VISIBLE_DEVICES", ""), ("NCCL_SOCKET_IFNAME", "lo")]));
    errors
}

#[test]
fn it_exports_all_of_the_header_and_only_nccl_names() {
    let (mut exported, declared) = (exported(), declared());
    assert!(declared.contains("ncclAllReduce") && declared.contains("ncclGetLastError"));
    assert_eq!(&declared - &exported, BTreeSet::new());
    exported.retain(|name| !name.trim_start_matches('p').starts_with("nccl"));
    assert_eq!(exported, BTreeSet::new());
}

#[test]
fn a_c_program_links_and_gets_clean_errors() {
    let errors = run_c("tests/client.c".as_ref());
    assert!(
        errors.contains("ncclCommInitRank: rank 2 is not one of 2 ranks"),
        "{errors}"
    );
}

#[test]
fn a_profiler_can_wrap_a_function() {
    assert_eq!(run_c("tests/profiler.c".as_ref()), "");
}

#[test]
fn what_the_header_leaves_out_names_itself_in_an_error_under_both_names() {
    let mut names = &exported() - &declared();
    // NCCL declares this one with its device API.
    names.retain(|name| name.starts_with("nccl") && name != "ncclCommQueryProperties");
    assert!(names.contains("ncclCommGrow"));
    let lines = |form: fn(&String) -> String| names.iter().map(form).collect::<String>();
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    let declarations = lines(|name| format!("void {name}(void), p{name}(void);\n"));
    let calls = lines(|name| format!("{name}(), p{name}();\n"));
    std::fs::write(
        &source,
        format!("{declarations}int main(void) {{\n{calls}}}\n"),
    )
    .unwrap();
    let errors = run_c(source.path());
    for name in names {
        let words = format!("] {name}: oxccl does not offer ");
        assert_eq!(errors.matches(&words).count(), 2, "{name}\n{errors}");
    }
}

mod abi {
    use super::*;

    /// Each file in that folder lists symbols, such as NCCL's exports or PyTorch's imports.
    #[test]
    #[ignore = "needs OXCCL_ABI"]
    fn it_exports_every_listed_symbol() {
        let folder = std::env::var_os("OXCCL_ABI").expect("OXCCL_ABI is not set");
        let lists = std::fs::read_dir(folder).unwrap();
        let lists = lists.map(|entry| std::fs::read_to_string(entry.unwrap().path()).unwrap());
        let lists = lists.collect::<Vec<_>>().join("\n");
        let listed: BTreeSet<_> = lists.split_whitespace().map(String::from).collect();
        assert!(listed.contains("ncclAllReduce"));
        assert_eq!(&listed - &exported(), BTreeSet::new());
    }
}
