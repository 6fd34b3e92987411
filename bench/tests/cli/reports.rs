//! What `-J`, `--trace` and `--html` may replace, and the file names that a table shows.

use std::fs;

use crate::{SWAP, Shell};

const BENCH: &str = "bench all_gather -g 2 --sizes 1K -n 1";
const COMPARE: &str = "compare all_gather --sizes 1K -n 1 --schedule swap.xml --schedule swap.xml";

#[test]
fn no_output_replaces_an_input_a_schedule_or_another_output() {
    let shell = Shell::new().with("NCCL_CONF_FILE", "nccl.conf");
    shell.write("nccl.conf", "# mine");
    std::os::unix::fs::symlink("swap.xml", shell.path("link.json")).unwrap();
    for (command, flag) in [
        (BENCH, "-J"),
        (BENCH, "--trace"),
        (COMPARE, "-J"),
        (COMPARE, "--html"),
    ] {
        for path in ["swap.xml", "link.json", "accumulate.xml", "nccl.conf"] {
            let before = fs::read(shell.path(path)).unwrap();
            let words = format!("cannot write {path}");
            shell.fails(&format!("{command} {flag} {path}"), 1, &words);
            assert_eq!(fs::read(shell.path(path)).unwrap(), before);
        }
    }
    shell.fails(&format!("{BENCH} -J a --trace ./a"), 1, "another output");
    shell.fails(&format!("{COMPARE} -J a --html a"), 1, "another output");
    shell.write("libnccl.so.2", "a library");
    shell.fails(
        "compare all_reduce --nccl . -J libnccl.so.2",
        1,
        "this run reads",
    );
}

#[test]
fn a_refused_or_killed_run_leaves_the_old_files() {
    let shell = Shell::new();
    for (command, flag) in [(BENCH, "--trace"), (COMPARE, "--html")] {
        let command = format!("{command} -J out.json {flag} other");
        let paths = ["out.json", "other"];
        paths.iter().for_each(|path| shell.write(path, "old"));
        shell.fails(&format!("{command} --backend cuda"), 1, "needs a GPU");
        let script = format!(
            "rm -f table; oxccl {command} -n 2000000000 -z 2 >table &
             until grep -qs '(elements)' table; do kill -0 $!; sleep 0.05; done
             kill -9 $!"
        );
        assert_eq!(shell.script(&script).status, 0);
        for path in paths {
            assert_eq!(fs::read_to_string(shell.path(path)).unwrap(), "old");
        }
    }
}

#[test]
fn an_endless_run_leaves_the_report_of_its_last_whole_cycle() {
    let shell = Shell::new();
    let script = "
        oxccl bench all_reduce -g 2 --sizes 8,1K -n 1 -N 0 -J out.json >table &
        until (($(grep -c ' float ' table) > 6)); do kill -0 $!; sleep 0.05; done
        kill -9 $!";
    shell.write("table", "");
    assert_eq!(shell.script(script).status, 0);
    let json = shell.json("out.json");
    let rows = json["results"].as_array().unwrap().iter();
    assert_eq!(Vec::from_iter(rows.map(|row| &row["size"])), [8, 1024]);
    assert_eq!(json["out_of_bounds"]["okay"], "true");
}

#[test]
fn control_characters_in_a_file_name_are_escaped() {
    let shell = Shell::new().with("name", "a\n1 \x1b[2J.xml");
    shell.write("a\n1 \x1b[2J.xml", SWAP);
    for command in [
        format!("oxccl {BENCH} --schedule \"$name\" --trace \"$name.json\""),
        format!("MSCCL_XML_FILES=$name oxccl {BENCH} --sizes 8"),
        format!("oxccl {COMPARE} --schedule \"$name\""),
        "oxccl compare all_gather --sizes 1K --schedule \"$name\" --schedule swap.xml".into(),
        format!("oxccl {BENCH} --schedule \"$name\" -g 3"),
        format!("oxccl {BENCH} --schedule \"$name.absent\""),
        format!("oxccl {BENCH} -J \"$name\""),
        "oxccl bench all_reduce --schedule \"$name\"".into(),
        "oxccl compare all_reduce --nccl \"$name\"".into(),
    ] {
        let outcome = shell.script(&command);
        let said = outcome.stdout + &outcome.stderr;
        assert!(said.contains(r"a\n1 \u{1b}[2J.xml"), "{command}\n{said}");
        assert!(!said.contains('\x1b'), "{command}\n{said}");
    }
}
