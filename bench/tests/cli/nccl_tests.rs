//! The flags, variables and programs of nccl-tests, and what scripts expect of its output.

use crate::bench::{assert_all_right, column, rows, what_ran};
use crate::{SWAP, Shell};

#[test]
fn threads_multiply_the_ranks() {
    for flags in [
        "-t 2 -g 2",
        "-t 4 -z 1",
        "-t 2 -g 2 -p 1 -z 3 -m 2",
        "-g 4 -p 1",
    ] {
        let table = Shell::new().ok(&format!("bench alltoall --sizes 1K,64K -n 3 {flags}"));
        assert_eq!(column(&table, 1), ["64", "4096"], "{table}");
        assert_all_right(&table, 2);
    }
    let table = Shell::new().ok("bench all_gather --schedule swap.xml --sizes 1K -t 2");
    assert!(table.contains("# nThread 2 nGpus 1 "), "{table}");
}

#[test]
fn hypercube_gathers_on_a_power_of_two_of_ranks() {
    let shell = Shell::new();
    for ranks in [1, 2, 8] {
        let flags = format!("-g {ranks} --sizes 0,1000,300K -n 2 -m 2 -u 1 -J out.json");
        let table = shell.ok(&format!("bench hypercube_perf {flags}"));
        assert_all_right(&table, 3);
        assert!(rows(&table).iter().all(|row| row.len() == 13), "{table}");
        let cell = &shell.json("out.json")["results"][2]["in_place"];
        let [time, algorithm, bus] =
            ["time", "alg_bw", "bus_bw"].map(|it| cell[it].as_f64().unwrap());
        let received = 307.2 * f64::from(ranks - 1) / f64::from(ranks);
        assert!((algorithm * time - received).abs() < 1e-9 && bus == algorithm);
    }
    let table = shell.ok("bench hypercube -g 3 -b 1K -e 1K -N 0");
    assert!(rows(&table).is_empty() && table.contains("power of 2 of ranks, not 3"));
}

#[test]
fn alltoallv_has_the_sizes_of_nccl_tests() {
    for (spread, ranks, sizes) in [
        ("1", 4, ["0", "1008", "307200"]),
        ("0", 4, ["0", "1024", "307200"]),
        ("0.5", 3, ["0", "992", "307200"]),
        ("1", 1, ["0", "1024", "307200"]),
    ] {
        let shell = Shell::new().with("NCCL_TESTS_ALLTOALLV_SPREAD", spread);
        let table = shell.ok(&format!(
            "bench alltoallv -g {ranks} --sizes 0,1K,300K -n 2"
        ));
        assert_eq!(column(&table, 0), sizes);
        assert_eq!(
            [column(&table, 8), column(&table, 12)],
            [["0"; 3], ["N/A"; 3]]
        );
    }
}

#[test]
fn alltoallv_follows_a_traffic_matrix() {
    let shell = (Shell::new().with("NCCL_TESTS_ALLTOALLV_MATRIX_FILE", "traffic"))
        .with("NCCL_TESTS_ALLTOALLV_MATRIX_SCALE", "1000")
        .with("NCCL_TESTS_ALLTOALLV_PRINT_SUMMARY", "1");
    let bench = "bench alltoallv -g 3 -n 2";
    shell.fails(bench, 1, "MATRIX_FILE=traffic: No such file");
    shell.write("traffic", "0 0 0\r\n48 160 16\r\n64 320 0\r\n");
    let table = shell.ok(&format!("{bench} -b 1M -e 1M -d half"));
    let row = &rows(&table)[0];
    assert_eq!([row[0], row[1], row[8]], ["480000", "0", "0"]);
    let line = "\n#   rank=1 send_bytes=224000 recv_bytes=480000 alg_bw=";
    assert_eq!(table.matches(line).count(), 2, "{table}");
    for (flags, words) in [
        ("-b 1K -e 1K", "needs buffers of 480000 bytes"),
        ("-b 1M -e 2M", "-b and -e must be equal"),
        ("-g 4", "3 rows, for 4 ranks"),
        ("-J traffic", "which this run reads"),
    ] {
        shell.fails(&format!("{bench} {flags}"), 1, words);
    }
}

#[test]
fn a_flag_that_cannot_apply_gets_a_notice() {
    let flags = "-g 2 --sizes 1K -G 5 -y 1 -R 2 -D 1 -V 8 -x 1 -K 3";
    let shell = Shell::new();
    let table = shell.ok(&format!("bench all_reduce {flags}"));
    assert_all_right(&table, 1);
    for flag in [
        "-G is", "-y is", "-R is", "-D is", "-V is", "-K is", "-x has",
    ] {
        assert_eq!(table.matches(&format!("\n# {flag} ")).count(), 1, "{table}");
    }
    assert!(table.contains(" graph: 0 "), "{table}");
    let files = "--schedule swap.xml --schedule swap.xml";
    let table = shell.ok(&format!(
        "compare all_gather {files} --sizes 1K -t 2 -G 5 -I 1"
    ));
    assert!(table.contains("# -G is ignored") && table.contains("# -I is ignored"));
}

#[test]
fn a_value_that_nccl_tests_misreads_gets_one_warning() {
    let shell = (Shell::new().with("NCCL_TESTS_MIN_BW", "0GB")).with("NCCL_TESTS_SPLIT", "7");
    let outcome =
        shell.run("bench all_reduce -g 2 -b 1e3 --max 2K -f 2.0 -w -1 -d fp32 -o add -z 9");
    assert_eq!(
        column(&outcome.stdout, 0),
        ["1000", "2000"],
        "{}",
        outcome.stderr
    );
    let warnings = [
        "-f 2.0: using 2",
        "-w -1: using 0",
        "-d fp32: using float",
        "-o add: using sum",
        "-z 9: using 2",
        "NCCL_TESTS_SPLIT=7: using one group",
        "NCCL_TESTS_MIN_BW=0GB: using 0",
    ];
    let expected = String::from_iter(warnings.map(|words| format!("warning: {words}\n")));
    assert_eq!((outcome.status, outcome.stderr), (0, expected));
}

#[test]
fn each_iteration_can_be_timed() {
    let shell = Shell::new();
    let table = shell.ok("bench all_reduce -t 2 --sizes 1K -n 5 -I 1 -K 2 -J out.json");
    let row = &rows(&table)[0];
    assert_eq!((row.len(), row[8], row[16]), (21, "0", "0"));
    assert!(table.contains("#wrong    i_min    i_max    i_p99    i_cv%     time"));
    let figures = &shell.json("out.json")["results"][0]["in_place_per_iter"];
    let times = figures["times_us"].as_array().unwrap().iter();
    let times = Vec::from_iter(times.map(|time| time.as_f64().unwrap()));
    assert_eq!(times.len(), 5);
    assert_eq!(figures["max_us"], times[2].max(times[3]).max(times[4]));
}

#[test]
fn every_row_has_13_fields_and_a_line_below_says_what_ran() {
    let table = Shell::new().ok("bench sendrecv -g 2 --sizes 0,8,16 -o all -n 1");
    assert_eq!(column(&table, 3)[2..4], ["sum", "prod"]);
    assert_eq!(Vec::from_iter(rows(&table).iter().map(Vec::len)), [13; 18]);
    assert_eq!(what_ran(&table)[17], "sendrecv LL 1");
    assert_eq!(table.matches("\n# Ran from 8 to 16 bytes: ").count(), 6);
}

#[test]
fn the_first_line_with_the_word_bandwidth_is_the_average() {
    let shell = Shell::new().with("MSCCL_XML_FILES", "bandwidth.xml");
    shell.write("bandwidth.xml", SWAP);
    for flags in ["", "--schedule bandwidth.xml --trace bandwidth.json"] {
        let table = shell.ok(&format!("bench all_gather -g 2 --sizes 1K {flags}"));
        let first = table.lines().find(|line| line.contains("bandwidth"));
        assert!(
            first.unwrap().starts_with("# Avg bus bandwidth    : "),
            "{table}"
        );
        assert!(what_ran(&table)[0].starts_with(r"band\u{77}idth.xml"));
    }
}
