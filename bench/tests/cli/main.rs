//! The `oxccl` binary as a user runs it, on the host backend.

mod bench;
mod browser;
mod compare;
mod convert;
mod doctor;
mod files;
mod launchers;
mod link_graphs;
mod mpi_nodes;
mod nccl_tests;
mod node_files;
mod odd_input;
mod plans;
mod plugin;
mod processes;
mod reports;
mod run;
mod settings;
mod show;
mod simulate;
mod softroce;
mod sources;
mod start_up;
mod synth;
mod trace;
mod tune;
mod tutorial;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// A folder to run in, which holds the fixtures.
struct Shell {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

const OXCCL: &str = env!("CARGO_BIN_EXE_oxccl");
const SWAP: &str = include_str!("fixtures/swap.xml");
/// The launchers have Debian's names, under which both can be installed.
const OPEN_MPI: &str =
    "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo";
const MPICH: &str = "mpirun.mpich -hosts 127.0.0.1 -iface lo";

fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
}

impl Outcome {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            status: output.status.code().expect("not killed by a signal"),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// The standard output of a run that must have succeeded.
    #[track_caller]
    fn success(self) -> String {
        assert_eq!(self.status, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }
}

impl Shell {
    fn new() -> Self {
        let shell = Self {
            folder: TempDir::new().unwrap(),
            variables: Vec::new(),
        };
        shell.write("swap.xml", SWAP);
        shell.write("accumulate.xml", include_str!("fixtures/accumulate.xml"));
        shell
    }

    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    fn with_all(self, variables: &[(&'static str, &str)]) -> Self {
        (variables.iter()).fold(self, |shell, (name, value)| shell.with(name, value))
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// Links the corpus into the folder, and gives each file's path and verdict from its index.
    fn link_corpus(&self) -> Vec<(String, String)> {
        let corpus = std::env::var_os("OXCCL_CORPUS").expect("OXCCL_CORPUS is set");
        let corpus = Path::new(&corpus).canonicalize().unwrap();
        std::os::unix::fs::symlink(&corpus, self.path("corpus")).unwrap();
        let index = std::fs::read_to_string(corpus.join("index.tsv")).unwrap();
        let mut rows = index.lines().map(|line| Vec::from_iter(line.split('\t')));
        let titles = rows.next().unwrap();
        let verdict = titles.iter().position(|&it| it == "verdict").unwrap();
        Vec::from_iter(rows.map(|row| (format!("corpus/{}", row[0]), row[verdict].into())))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }

    /// Writes `text` with its first `old` replaced by `new`.
    fn write_edited(&self, name: &str, text: &str, old: &str, new: &str) {
        self.write(name, &text.replacen(old, new, 1));
    }

    /// Runs `oxccl` with no GPU in sight and none of the caller's variables.
    fn run(&self, arguments: &str) -> Outcome {
        self.outcome(Command::new(OXCCL).args(arguments.split_whitespace()))
    }

    /// Runs a bash script in the same way, up to its first failure, with `oxccl` on the path.
    fn script(&self, script: &str) -> Outcome {
        let folder = Path::new(OXCCL).parent().unwrap().display();
        let script = format!("PATH=\"{folder}:$PATH\"\n{script}");
        self.outcome(Command::new("bash").args(["-e", "-o", "pipefail", "-c", &script]))
    }

    fn outcome(&self, command: &mut Command) -> Outcome {
        command.current_dir(&self.folder).env_clear();
        command.env("CUDA_VISIBLE_DEVICES", "");
        Outcome::of(command.envs(self.variables.iter().cloned()))
    }

    /// The standard output of a run that must succeed.
    #[track_caller]
    fn ok(&self, arguments: &str) -> String {
        println!("oxccl {arguments}");
        self.run(arguments).success()
    }

    #[track_caller]
    fn fails(&self, arguments: &str, expected_status: i32, words: &str) {
        let Outcome { status, stderr, .. } = self.run(arguments);
        assert_eq!(status, expected_status, "oxccl {arguments}\n{stderr}");
        assert!(stderr.contains(words), "oxccl {arguments}\n{stderr}");
    }
}

#[test]
fn every_command_has_help_with_examples() {
    let overview = Shell::new().ok("--help");
    let (_, commands) = overview.split_once("Commands:\n").unwrap();
    let commands = commands
        .lines()
        .map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = commands.filter(|&command| command != "help").collect();
    assert!(commands.contains(&"tune") && overview.contains("Examples:"));
    for command in commands {
        let help = Shell::new().ok(&format!("{command} --help"));
        assert!(help.contains(&format!("\n  oxccl {command} ")), "{help}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"
        source <(oxccl completions bash)
        COMP_WORDS=(oxccl tu); COMP_CWORD=1; _oxccl oxccl tu oxccl
        echo "${COMPREPLY[@]}"
        COMP_WORDS=(oxccl compare --ht); COMP_CWORD=2; _oxccl oxccl --ht compare
        echo "${COMPREPLY[@]}""#;
    assert_eq!(Shell::new().script(script).stdout, "tune\n--html\n");
}
