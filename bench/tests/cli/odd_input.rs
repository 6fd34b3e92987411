//! Absurd files, paths that are no plain files, and settings that mean nothing.

use std::fs::File;

use oxccl::Settings;

use crate::{SWAP, Shell};

/// Runs a script with 1 GiB of memory, which must end in the verdict `malformed`.
#[track_caller]
fn assert_malformed(shell: &Shell, script: &str, reason: &str) {
    let outcome = shell.script(&format!("ulimit -v 1048576; {script}"));
    let said = outcome.stdout + &outcome.stderr;
    assert!(said.contains(": malformed\n"), "{script}\n{said}");
    assert!(said.contains(reason), "{script}\n{said}");
    assert_eq!(outcome.status, 1, "{script}");
}

#[test]
fn absurd_numbers_and_nesting_are_malformed_within_little_memory() {
    let shell = Shell::new();
    for name in ["ngpus", "nchannels", "nchunksperloop", "s_chunks", "cnt"] {
        let absurd = format!(" {name}=\"2000000000\" was=");
        shell.write("a.xml", &SWAP.replace(&format!(" {name}="), &absurd));
        assert_malformed(&shell, "oxccl check a.xml", name);
    }
    shell.write("a.xml", &SWAP.replace("</algo>", &"<a>".repeat(500_000)));
    assert_malformed(&shell, "oxccl check a.xml", "nested");
}

#[test]
fn a_short_file_cannot_use_up_the_memory() {
    let step = "<step type='re' srcbuf='i' srcoff='0' dstbuf='o' dstoff='0' cnt='2000' \
                depid='-1' hasdep='0'/>";
    let shell = Shell::new();
    let text = format!(
        "<algo coll='custom' proto='LL' nchunksperloop='2000' inplace='0'><gpu id='0'>\
         <tb id='0' send='-1' recv='-1' chan='0'>{}</tb></gpu></algo>",
        step.repeat(10_000)
    );
    shell.write("a.xml", &text);
    assert_malformed(&shell, "oxccl check a.xml", "memory limit");
}

#[test]
fn what_is_no_schedule_file_is_malformed_within_little_memory() {
    let shell = Shell::new();
    let huge = File::create(shell.path("huge.xml")).unwrap();
    huge.set_len(3 << 30).unwrap();
    for (script, reason) in [
        ("oxccl check huge.xml", "larger than 2 GiB"),
        ("oxccl check /dev/zero", "longer than 128 MiB"),
        ("oxccl check /dev/null", "empty"),
        ("mkfifo pipe; oxccl check pipe", "empty"),
    ] {
        assert_malformed(&shell, script, reason);
    }
    let config = Shell::new().with("MSCCL_CONFIG", "/dev/zero");
    config.fails("bench all_reduce", 1, "MSCCL_CONFIG file /dev/zero");
}

#[test]
fn a_file_that_cannot_be_read_is_not_called_malformed() {
    let shell = Shell::new().with("MSCCL_XML_FILES", "absent.xml");
    for command in ["check", "show", "emit", "convert --repair", "simulate"] {
        for (path, cause) in [("absent.xml", "No such file"), (".", "directory")] {
            let outcome = shell.run(&format!("{command} {path}"));
            let said = outcome.stdout + &outcome.stderr;
            assert!(said.contains(&format!("{path}: unreadable\n")), "{said}");
            assert!(said.contains(cause) && outcome.status == 1, "{said}");
        }
    }
    shell.fails("bench all_reduce", 1, "absent.xml is refused (unreadable)");
}

#[test]
fn what_is_ignored_gets_one_warning_wherever_a_file_is_used() {
    let shell = Shell::new();
    shell.write("a.xml", &SWAP.replace("maxBytes", "maxByte"));
    let config = "<msccl_algos><load path='a.xml' block='2'/></msccl_algos>";
    shell.write("config.xml", config);
    let warnings = |command: &str, name: &str| {
        let outcome = shell.script(command);
        assert_eq!(outcome.status, 0, "{command}\n{}", outcome.stderr);
        let said = outcome.stdout + &outcome.stderr;
        said.matches(&format!(" the attribute \"{name}\" ")).count()
    };
    let bench = "bench all_gather -g 2 --sizes 1K -n 1";
    let imposed = format!("{bench} --schedule");
    for command in ["check", "show", "emit", "convert", "simulate", &imposed] {
        assert_eq!(warnings(&format!("oxccl {command} a.xml"), "maxByte"), 1);
    }
    let listed = format!("MSCCL_CONFIG=config.xml oxccl {bench}");
    assert_eq!(["maxByte", "block"].map(|it| warnings(&listed, it)), [1, 1]);
}

#[test]
fn a_file_name_cannot_command_the_terminal_from_an_error() {
    let shell = Shell::new();
    shell.write("a\u{1b}[2J", SWAP);
    for command in [
        "show swap.xml --html",
        "simulate swap.xml --topology",
        "tune reduce",
    ] {
        shell.fails(&format!("{command} a\u{1b}[2J"), 1, "a\\u{1b}[2J");
    }
}

#[test]
fn a_pipe_is_read_to_its_end() {
    let slow = "{ head -c 99 swap.xml; sleep 0.1; tail -c +100 swap.xml; }";
    let outcome = Shell::new().script(&format!("{slow} | oxccl check /dev/stdin"));
    assert_eq!(outcome.stdout, "/dev/stdin: ok\n");
}

#[test]
fn odd_paths_and_empty_entries_load() {
    let bench = "oxccl bench all_gather -g 2 --sizes 1K";
    let setup = r#"name=$'-é "a" & b,\xff;%.xml'; cp swap.xml "./$name""#;
    let config = "<msccl_algos><load path='-é \"a\" &amp; b,.xml'/></msccl_algos>";
    for script in [
        format!("{setup}; MSCCL_XML_FILES=\"::$name:\" {bench}"),
        format!("{setup}; mv -- \"$name\" '-é \"a\" & b,.xml'; MSCCL_CONFIG='my list' {bench}"),
    ] {
        let shell = Shell::new().with("NCCL_ALGO", "MSCCL");
        shell.write("my list", config);
        let outcome = shell.script(&script);
        assert_eq!(outcome.status, 0, "{script}\n{}", outcome.stderr);
    }
}

#[test]
fn a_file_name_cannot_add_a_line_to_the_verdicts() {
    let outcome = Shell::new().script(r"cp swap.xml $'a\nb'; oxccl check $'a\nb' $'c: ok\nd'");
    let verdicts = "a\\nb: ok\nc: ok\\nd: unreadable\n";
    assert!(outcome.stdout.starts_with(verdicts), "{}", outcome.stdout);
}

/// A value is refused or warned of under its variable's name, or kept as the text or path that it is.
#[test]
fn no_documented_setting_drops_a_value_in_silence() {
    const NONSENSE: &str = "?what?";
    let page = include_str!("../../../docs/settings.md");
    let cells = page.lines().filter_map(|row| row.split('|').nth(1));
    let prefixes = ["NCCL_", "MSCCL_", "OXCCL_"];
    let names = (cells.flat_map(|cell| cell.split('`')))
        .filter(|word| prefixes.iter().any(|prefix| word.starts_with(prefix)));
    let mut named = 0;
    for name in names {
        match Settings::from_pairs([(name, NONSENSE)]) {
            Err(error) => {
                assert!(error.to_string().starts_with(name), "{error}");
                named += 1;
            }
            Ok(settings) if !settings.warnings().is_empty() => {
                assert!(settings.warnings()[0].starts_with(name), "{name}");
                named += 1;
            }
            Ok(settings) => {
                // The list of variables holds it once more, unless it is a secret.
                let kept = format!("{settings:?}").matches(NONSENSE).count();
                assert!(kept >= 2 || settings.variables().is_empty(), "{name}");
            }
        }
    }
    assert!(named > 10);
    let shell = Shell::new().with("OXCCL_TIMEOUT", NONSENSE);
    shell.fails("bench all_reduce", 1, "OXCCL_TIMEOUT=?what?");
}
