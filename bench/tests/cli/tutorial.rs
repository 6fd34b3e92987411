//! The tutorial's commands, in its order and in one folder.

use crate::Shell;

/// Each `sh` block must succeed, unless it ends in `# refused`. Each line of a `text` block must be
/// in the output of the block before it.
#[test]
fn the_tutorial_does_what_it_says() {
    let shell = Shell::new();
    let (mut printed, mut scripts) = (String::new(), 0);
    let page = include_str!("../../../docs/tutorial.md");
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", script) => {
                let outcome = shell.script(script);
                printed = outcome.stdout + &outcome.stderr;
                let status = i32::from(script.ends_with("# refused\n"));
                assert_eq!(outcome.status, status, "{script}{printed}");
                scripts += 1;
            }
            ("text", lines) => {
                for line in lines.lines() {
                    assert!(printed.contains(line), "{line}\nis not in\n{printed}");
                }
            }
            (language, _) => panic!("a block in {language:?} would not be tested"),
        }
    }
    assert!(scripts > 0);
}
