//! NCCL's variables and files, as job scripts set them.

use crate::Shell;

#[test]
fn a_file_that_cannot_be_opened_gets_one_warning() {
    for (name, used) in [
        ("NCCL_CONF_FILE", "using the environment"),
        ("NCCL_DEBUG_FILE", "using standard output"),
    ] {
        let shell = Shell::new().with("NCCL_DEBUG", "WARN");
        let output = (shell.with(name, "absent/file")).ok("bench all_reduce -g 2 --sizes 1K");
        let warnings: Vec<_> = output.lines().filter(|it| it.contains("WARN ")).collect();
        assert_eq!(warnings.len(), 1, "{output}");
        assert!(warnings[0].contains(&format!("{name}=absent/file: ")));
        assert!(warnings[0].contains(used), "{output}");
    }
}
