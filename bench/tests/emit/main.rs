//! Compares what `oxccl emit` prints for every built-in with `snapshot.txt`.
//!
//! The snapshot has each distinct piece once: the generated layouts, the reductions, the `Kernel`
//! structs and the tables. It leaves out `kernels/device`, which is copied into every kernel as it is.
//!
//! After an intended change, run `UPDATE_SNAPSHOT=1 cargo test -p oxccl-cli --test emit` and review
//! the snapshot's diff.

use std::fs;
use std::process::Command;

const SNAPSHOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emit/snapshot.txt");
const FOLDER: &str = env!("CARGO_TARGET_TMPDIR");
/// Each algorithm with its options, and the collectives that it serves.
const BUILT_INS: [(&str, &str); 5] = [
    (
        "ring --ranks 3",
        "all_reduce all_gather reduce_scatter broadcast reduce",
    ),
    ("tree --ranks 3", "all_reduce broadcast reduce"),
    (
        "allpairs --ranks 3",
        "all_reduce all_gather reduce_scatter alltoall broadcast reduce gather scatter",
    ),
    ("oneshot --ranks 3", "all_reduce"),
    (
        "hierarchical --ranks 4 --ranks-per-node 2",
        "all_reduce all_gather reduce_scatter",
    ),
];

/// The files of `kernels/device` that lie among the generated code.
const COPIED: [&str; 3] = [
    include_str!("../../../kernels/device/round.cuh"),
    include_str!("../../../kernels/device/short.cuh"),
    include_str!("../../../kernels/device/direct_round.cuh"),
];

fn oxccl(arguments: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxccl"));
    command.env_clear().current_dir(FOLDER);
    let output = command.args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The distinct pieces of generated code, numbered in the order in which they first appear.
#[derive(Default)]
struct Pieces(Vec<String>);

impl Pieces {
    fn number(&mut self, piece: &str) -> usize {
        self.0.iter().position(|it| it == piece).unwrap_or_else(|| {
            self.0.push(piece.into());
            self.0.len() - 1
        })
    }
}

/// One kernel's layouts and structs by their numbers in `pieces`, and then its tables, a rank to a line.
fn condense(source: &str, pieces: &mut Pieces) -> String {
    let without = |text: String, file: &&str| text.replace(&format!("\n{file}"), "");
    let source = COPIED.iter().fold(source.into(), without);
    let (layouts, _) = source.split_once("\n\n// Loads, stores").unwrap();
    let (_, generated) = source.split_once("// The reductions of").unwrap();
    let (structs, rest) = generated.split_once("extern \"C\"").unwrap();
    let (_, tables) = rest.split_once("launched with.\n").unwrap();
    let structs = structs.split_terminator("\n\n").skip(1);
    let code = [layouts].into_iter().chain(structs);
    let numbers: Vec<_> = code.map(|piece| pieces.number(piece)).collect();
    let tables = tables.replace("\n//\n", "\n").replace("\n//   ", " | ");
    format!("pieces {numbers:?}\n{tables}")
}

#[test]
fn the_built_ins_compile_to_the_snapshot() {
    let (mut pieces, mut actual) = (Pieces::default(), String::new());
    for (algorithm, collectives) in BUILT_INS {
        for collective in collectives.split(' ') {
            let schedule = oxccl(&format!("gen {algorithm} {collective}"));
            fs::write(format!("{FOLDER}/emit.xml"), schedule).unwrap();
            // One protocol for each of a plan's two forms.
            for protocol in ["LL", "Direct"] {
                let source = oxccl(&format!("emit emit.xml --protocol {protocol}"));
                let kernel = condense(&source, &mut pieces);
                actual += &format!("== {algorithm} {collective}, {protocol}: {kernel}");
            }
        }
    }
    for (number, piece) in pieces.0.iter().enumerate() {
        actual += &format!("== piece {number}\n{piece}\n");
    }
    if std::env::var_os("UPDATE_SNAPSHOT").is_some() {
        fs::write(SNAPSHOT, &actual).unwrap();
    }
    let expected = fs::read_to_string(SNAPSHOT).unwrap();
    for (line, (actual, expected)) in (1..).zip(actual.lines().zip(expected.lines())) {
        assert_eq!(actual, expected, "line {line} of {SNAPSHOT}");
    }
    assert_eq!(actual.lines().count(), expected.lines().count());
}
