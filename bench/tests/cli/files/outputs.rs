//! Where a command's file may go, and what becomes of the one that was there.

use std::fs;

use crate::{SWAP, Shell, assert_has};

#[test]
fn no_name_of_the_input_can_be_the_output() {
    let shell = Shell::new();
    shell.write("a.xml", "not even XML yet");
    let links = shell.script("ln a.xml hard; ln -s a.xml soft; ln -s . here");
    assert_eq!(links.status, 0);
    for page in ["a.xml", "./a.xml", "hard", "soft", "here/a.xml"] {
        let show = format!("show a.xml --html {page}");
        shell.fails(&show, 1, "it is a.xml, which this run reads");
        let kept = fs::read_to_string(shell.path(page)).unwrap();
        assert_eq!(kept, "not even XML yet");
    }
}

#[test]
fn no_output_replaces_a_file_that_a_setting_names() {
    for (variable, value, text) in [
        ("NCCL_TOPO_FILE", "in", "<graphs/>"),
        ("NCCL_CONF_FILE", "in", "# Nothing yet"),
        ("NCCL_NET_PLUGIN", "other, ./in", "INPUT(libplugin.so.1)"),
        ("NCCL_TUNER_PLUGIN", "./in", "INPUT(libplugin.so.1)"),
        ("OXCCL_NVRTC", "in", "INPUT(libnvrtc.so.13)"),
    ] {
        let shell = Shell::new().with(variable, value);
        shell.write("in", text);
        for command in [
            "bench all_gather -g 2 --sizes 1K -J in",
            "bench all_gather -g 2 --sizes 1K --trace in",
            "compare all_gather --schedule swap.xml --schedule ring --sizes 1K --html in",
            "tune all_gather -g 2 --sizes 1K -J in",
            "show swap.xml --html in",
        ] {
            shell.fails(command, 1, "in, which this run reads");
        }
        let shell = shell.with_all(&[("NCCL_DEBUG", "WARN"), ("NCCL_DEBUG_FILE", "in")]);
        let printed = shell.ok("simulate swap.xml --sizes 1K");
        assert_has(&printed, &["NCCL_DEBUG_FILE=in: ", "using standard output"]);
        assert_eq!(fs::read_to_string(shell.path("in")).unwrap(), text);
    }
}

#[test]
fn the_log_replaces_no_input_of_a_command() {
    let shell = Shell::new().with_all(&[("NCCL_DEBUG", "WARN"), ("NCCL_DEBUG_FILE", "100%%")]);
    let schedule = "\n".repeat(300) + SWAP;
    for (text, command) in [
        ("version = 1", "oxccl simulate swap.xml --topology in"),
        (&schedule, "oxccl simulate in"),
        (&schedule, "oxccl bench all_gather --schedule in --sizes 1K"),
        (
            "4 4\n4 4",
            "NCCL_TESTS_ALLTOALLV_MATRIX_FILE=in oxccl bench alltoallv -g 2 --sizes 1K",
        ),
    ] {
        shell.write("in", text);
        let printed = shell.script(&format!("ln -f in 100%; {command}")).success();
        assert_has(&printed, &["NCCL_DEBUG_FILE=100%: this run reads it"]);
        assert_eq!(fs::read_to_string(shell.path("in")).unwrap(), text);
    }
}

#[test]
fn a_library_or_topology_is_kept_though_no_path_names_it() {
    let shell = Shell::new().with_all(&[("NCCL_DEBUG", "WARN"), ("NCCL_DEBUG_FILE", "in")]);
    for (text, cause) in [
        ("\x7fELF", "it holds a program or library"),
        ("<system version='1'>", "it holds a topology"),
    ] {
        shell.write("in", text);
        shell.fails("bench all_gather -g 2 --sizes 1K -J in", 1, cause);
        shell.ok("simulate swap.xml --sizes 1K");
        assert_eq!(fs::read_to_string(shell.path("in")).unwrap(), text);
    }
}

#[test]
fn a_schedule_or_config_file_is_never_replaced_however_broken() {
    let shell = Shell::new();
    let utf16 = format!("\u{feff}{SWAP}");
    for text in [
        SWAP.into(),
        SWAP[..100].into(),
        format!("Generating...\n{SWAP}").into_bytes(),
        format!("<?xml version='1.0'?>{}", SWAP.replace('\n', "")).into_bytes(),
        Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes)),
        include_bytes!("../fixtures/tuned.xml").into(),
    ] {
        fs::write(shell.path("a.xml"), &text).unwrap();
        for schedule in ["page.html", "swap.xml"] {
            let show = format!("show --html a.xml {schedule}");
            shell.fails(&show, 1, "cannot write a.xml: it holds a");
            assert_eq!(fs::read(shell.path("a.xml")).unwrap(), text);
        }
    }
}

#[test]
fn a_replaced_file_keeps_its_mode_and_links_and_a_new_one_follows_the_umask() {
    let script = "umask 027; mkdir pages; echo old > pages/old; chmod 604 pages/old
        ln -s pages/old a; ln -s pages/new b
        for page in a b a; do oxccl show swap.xml --html $page > /dev/null; done
        cmp pages/old pages/new; stat -c '%n %a %F' a b pages/*; ls -A pages";
    let expected = "a 777 symbolic link\nb 777 symbolic link\n\
                    pages/new 640 regular file\npages/old 604 regular file\nnew\nold\n";
    assert_eq!(Shell::new().script(script).success(), expected);
}

#[test]
fn the_old_file_outlives_a_mistyped_input_and_a_write_that_fails() {
    let script = "mkdir pages; echo old > pages/a
        oxccl show absent.xml --html pages/a > /dev/null || echo refused
        (trap '' XFSZ; ulimit -f 1; oxccl show swap.xml --html pages/a) || echo failed
        cat pages/a; ls -A pages";
    assert_eq!(
        Shell::new().script(script).success(),
        "refused\nfailed\nold\na\n"
    );
}

#[test]
fn pipes_and_descriptors_get_the_page_after_what_they_have() {
    let script = "oxccl show swap.xml --html page > text
        oxccl show swap.xml --html /dev/null | cmp - text
        oxccl show swap.xml --html /dev/stdout | cmp - <(cat page text)
        oxccl show swap.xml --html /dev/stdout > both; cat page text | cmp - both
        cp text log; oxccl show swap.xml --html /dev/fd/5 5>> log; cat text page | cmp - log
        mkfifo pipe; cmp pipe page & oxccl show swap.xml --html pipe; wait $!; test -p pipe";
    Shell::new().script(script).success();
}

mod namespaces {
    use super::*;

    #[test]
    #[ignore = "needs root and unshare"]
    fn a_file_that_cannot_be_renamed_over_is_whole_after_a_full_disk_or_a_signal() {
        let shell = Shell::new();
        let script = "oxccl show swap.xml --html page > /dev/null
            mkdir disk sealed; mount -t tmpfs -o size=1M none disk
            touch disk/a mounted sealed/a; mount --bind disk/a mounted
            mount --bind -o ro sealed sealed; mount --bind disk/a sealed/a
            for out in mounted sealed/a; do
                show() { oxccl show swap.xml --html $out > /dev/null; }
                echo old > $out
                (ulimit -f 1; show) || kill -l $?
                cat /dev/zero > disk/filler || show || echo full
                cat $out; rm disk/filler
                show; cmp page $out
                cat page >> $out; show; cmp page $out
            done";
        shell.write("script", script);
        let said = shell.script("export PATH; unshare --mount bash -e script");
        assert_eq!(said.success(), "XFSZ\nfull\nold\n".repeat(2));
    }
}
