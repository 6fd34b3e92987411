//! The tutorial's commands, in its order and in one folder.

use crate::{Shell, assert_has};

const PAGE: &str = include_str!("../../../docs/tutorial.md");

/// Each `sh` block must succeed, unless it ends in `# refused` or `# needs a GPU`. Each line of a
/// `text` block must be in the output of the block before it.
fn follow(shell: &Shell, page: &str, setup: &str) {
    let (mut printed, mut scripts) = (String::new(), 0);
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", script) => {
                let outcome = shell.script(&format!("{setup}\n{script}"));
                printed = outcome.stdout + &outcome.stderr;
                let needs_gpu = script.ends_with("# needs a GPU\n");
                let status = i32::from(needs_gpu || script.ends_with("# refused\n"));
                assert_eq!(outcome.status, status, "{script}{printed}");
                assert_eq!(
                    printed.contains("needs an NVIDIA GPU"),
                    needs_gpu,
                    "{printed}"
                );
                scripts += 1;
            }
            ("text", lines) => assert_has(&printed, &Vec::from_iter(lines.lines())),
            (language, _) => panic!("a block in {language:?} would not be tested"),
        }
    }
    assert!(scripts > 0);
}

/// A built-in takes the place of the file that the first section makes.
#[test]
fn the_tutorial_does_what_it_says_from_the_link_graph_on() {
    let shell = Shell::new();
    shell.write("pairs.xml", &shell.ok("gen allpairs all_reduce --ranks 4"));
    let (_, rest) = PAGE.split_once("## From a link graph").unwrap();
    follow(&shell, rest, "");
}

#[test]
#[ignore = "needs OXCCL_TEST_MSCCLANG"]
fn the_whole_tutorial_does_what_it_says_with_mscclang() {
    let environment = std::env::var("OXCCL_TEST_MSCCLANG").expect("OXCCL_TEST_MSCCLANG is set");
    let shell = Shell::new().with("venv", &environment);
    follow(&shell, PAGE, r#". "$venv/bin/activate""#);
}
