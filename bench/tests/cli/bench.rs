//! `bench`.

use crate::{Shell, assert_has};

/// The fields of each line that is no comment.
pub fn rows(table: &str) -> Vec<Vec<&str>> {
    let lines = table.lines().filter(|line| !line.starts_with('#'));
    lines
        .map(|line| line.split_whitespace().collect())
        .collect()
}

/// The algorithm, protocol and blocks of each row. `bench` has them in the first line below that has
/// the row's size, and other tables in their last fields.
pub fn what_ran(table: &str) -> Vec<String> {
    if table.contains("algorithm  protocol  blocks\n") {
        return Vec::from_iter(rows(table).iter().map(|row| row[row.len() - 3..].join(" ")));
    }
    let lines: Vec<_> = table.lines().collect();
    let way = |size: usize, line: &str| {
        let (sizes, way) = line.strip_prefix("# Ran ")?.split_once(" bytes: ")?;
        let sizes = Vec::from_iter(sizes.split(' ').filter_map(|it| it.parse::<usize>().ok()));
        let way = way.rsplit_once(" block")?.0.replace(", ", " ");
        (sizes[0]..=*sizes.last()?).contains(&size).then_some(way)
    };
    let rows = (0..lines.len()).filter(|&index| !lines[index].starts_with('#'));
    rows.map(|index| {
        let size = column(lines[index], 0)[0].parse().unwrap();
        let mut below = lines[index..].iter();
        below.find_map(|line| way(size, line)).expect(table)
    })
    .collect()
}

pub fn column(table: &str, index: usize) -> Vec<&str> {
    rows(table).iter().map(|row| row[index]).collect()
}

#[track_caller]
pub fn assert_all_right(table: &str, expected_rows: usize) {
    assert_eq!(column(table, 8), vec!["0"; expected_rows], "{table}");
    assert_eq!(column(table, 12), vec!["0"; expected_rows], "{table}");
}

#[test]
fn the_table_has_the_layout_of_nccl_tests() {
    let table = Shell::new().ok("bench all_reduce -b8 -e 1MB -f 16 -g 4 --iters=2 --warm 2");
    assert_eq!(column(&table, 0), ["8", "128", "2048", "32768", "524288"]);
    assert_all_right(&table, 5);
    assert_has(
        &table,
        &[
            "# Collective test starting: all_reduce_perf\n",
            "# nThread 1 nGpus 4 minBytes 8 maxBytes 1048576 step: 16(factor) warmup iters: 2 iters: 2 agg iters: 1 validation: 1 graph: 0 unalign: 0\n",
            "# Backend: host; links: host\n",
            "#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong ",
            "\n      524288        131072     float     sum      -1  ",
            "# Out of bounds values : 0 OK\n",
            "# Avg bus bandwidth    : ",
        ],
    );
    assert_eq!(table.matches("#  Rank ").count(), 4);
    for line in table.lines().filter(|line| !line.starts_with('#')) {
        assert_eq!(line.split_whitespace().count(), 13, "{line}");
        assert_eq!(&line[110..], "       0", "{line}");
    }
}

#[test]
fn every_collective_is_right_at_odd_sizes_and_every_root() {
    let shell = Shell::new();
    let flags = "-g 3 --sizes 0,4,100,300001 -n 2 -m 2 -u 1 -r -1 -c 2";
    for collective in ["all_reduce", "all_gather", "reduce_scatter", "alltoall"] {
        assert_all_right(&shell.ok(&format!("bench {collective} {flags}")), 4);
    }
    for collective in ["broadcast", "reduce", "gather", "scatter"] {
        assert_all_right(&shell.ok(&format!("bench {collective} {flags}")), 12);
    }
    let table = shell.ok(&format!("bench sendrecv {flags} -z 1"));
    assert_eq!(
        (column(&table, 8), column(&table, 12)),
        (vec!["0"; 4], vec!["N/A"; 4])
    );
}

#[test]
fn every_type_and_operator_is_right() {
    for ranks in [1, 3, 4] {
        let command = format!("bench all_reduce -g {ranks} --sizes 2000 -n 1 -d all -o all");
        assert_all_right(&Shell::new().ok(&command), 72);
    }
}

#[test]
fn a_custom_schedule_is_checked_against_its_data_flow() {
    let shell = Shell::new();
    let table = shell.ok("bench custom --schedule accumulate.xml --sizes 100,300K -n 1 -o all");
    assert_all_right(&table, 8);
    assert_eq!(column(&table, 1)[..2], ["24", "76800"]);
    shell.fails("bench custom", 1, "--schedule");
    shell.fails("bench custom --schedule accumulate.xml -o avg", 1, "-o avg");
}

#[test]
fn the_check_of_a_custom_schedule_rounds_where_the_call_does() {
    let shell = Shell::new();
    let add = |step| {
        format!(
            r#"<step s="{step}" type="re" srcbuf="i" srcoff="2" dstbuf="o" dstoff="0" cnt="1" depid="-1" hasdep="0"/>"#
        )
    };
    let (start, end) = (include_str!("fixtures/accumulate.xml").rsplit_once("</tb>")).unwrap();
    let sums: String = (2..6).map(add).collect();
    shell.write("long.xml", &format!("{start}{sums}</tb>{end}"));
    for flag in ["", "--literal"] {
        let command = format!("bench custom --schedule long.xml --sizes 30K -n 1 -d all {flag}");
        assert_all_right(&shell.ok(command.trim_end()), 12);
    }
}

#[test]
fn sizes_step_and_round_as_in_nccl_tests() {
    let shell = Shell::new();
    for (flags, sizes) in [
        (
            "all_reduce -b 0 -e 4 -f 2 -d int8",
            &["0", "1", "2", "4"][..],
        ),
        (
            "all_reduce -b 1K -e 2.5K -i 0.75K",
            &["1024", "1792", "2560"],
        ),
        ("all_reduce -b 8 -e 8 -i 0 -N 2", &["8", "8"]),
        ("all_gather -g 3 --sizes 40,100", &["0", "96"]),
    ] {
        assert_eq!(column(&shell.ok(&format!("bench {flags} -n 1")), 0), sizes);
    }
    let table = shell.ok("bench all_reduce --sizes 1K,999999G -n 1");
    assert_eq!(column(&table, 0), ["1024"]);
    assert!(table.contains("# Larger sizes are left out"), "{table}");
}

#[test]
fn optional_columns_come_and_go() {
    let table =
        Shell::new().ok("bench reduce -g 2 --sizes 1K --placement in -c 0 -C 1 -S 1 -M 1 -R 2");
    let row = &rows(&table)[0];
    assert_eq!(
        (&row[5..9], row[12], row.len()),
        (&["N/A"; 4][..], "N/A", 15)
    );
    assert_has(&table, &["cputime", "timestamp", "# Memory held"]);
}

#[test]
fn rows_name_the_schedule_and_the_footer_says_where_it_was_passed_over() {
    let shell = Shell::new().with("MSCCL_XML_FILES", "swap.xml");
    let table = shell.ok("bench all_gather -g 2 --sizes 512,1K,4K,8K -n 1");
    let served = Vec::from_iter(
        what_ran(&table)
            .iter()
            .map(|way| way.starts_with("swap.xml")),
    );
    assert_eq!(served, [false, true, true, false]);
    assert_eq!(table.matches("# Passed over").count(), 1, "{table}");
    assert_has(&table, &["# Passed over swap.xml in 2 of 4 rows"]);

    let table = shell.ok("bench all_gather --schedule swap.xml --literal --sizes 512,8K -n 1");
    assert_all_right(&table, 2);
    assert_has(
        &table,
        &["\n# Ran from 512 to 8192 bytes: swap.xml, Simple, 1 block\n"],
    );
    assert!(!table.contains("Passed over"), "{table}");
}

#[test]
fn the_json_report_holds_the_table_and_only_our_variables() {
    let shell = Shell::new()
        .with("NCCL_ALGO", "ring")
        .with("TOKEN", "secret");
    shell.ok(
        "bench all_reduce -g 4 --sizes 1K,64K -n 10 --max-batch-bytes 192K --rounds 3 -J out.json",
    );
    let json = shell.json("out.json");
    assert!(!json.to_string().contains("secret"));
    assert_eq!(json["config"]["variables"]["NCCL_ALGO"], "ring");
    assert_eq!(json["out_of_bounds"]["okay"], "true");
    assert!(json["memory_bytes"].as_u64().unwrap() > 0);
    assert_eq!(json["results"][0]["actual_iterations"], 10);

    let row = &json["results"][1];
    assert_eq!(row["actual_iterations"], 3);
    assert_eq!(row["algorithm"], "ring");
    let cell = &row["in_place"];
    assert!(cell["rounds"].as_array().unwrap().contains(&cell["time"]));
    let [time, algorithm, bus] =
        ["time", "alg_bw", "bus_bw"].map(|key| cell[key].as_f64().unwrap());
    assert!((algorithm * time - 65.536).abs() < 1e-9);
    assert!((bus / algorithm - 1.5).abs() < 1e-9);
}

#[test]
fn a_failed_run_keeps_its_rows_and_its_error() {
    let shell = Shell::new()
        .with("MSCCL_XML_FILES", "swap.xml")
        .with("NCCL_ALGO", "MSCCL");
    shell.fails(
        "bench all_gather -g 2 --sizes 1K,8K -J out.json",
        1,
        "swap.xml",
    );
    let json = shell.json("out.json");
    assert_eq!(json["results"].as_array().unwrap().len(), 1);
    assert!(json["errors"][0].as_str().unwrap().contains("swap.xml"));
}

#[test]
fn too_little_bandwidth_fails_the_run() {
    let outcome = Shell::new()
        .with("NCCL_TESTS_MIN_BW", "1")
        .run("bench all_reduce --sizes 0");
    assert_eq!(outcome.status, 7);
    assert_has(&outcome.stdout, &[": 0.0000 FAILED\n"]);
}

#[test]
fn bad_requests_are_refused_in_words() {
    let shell = Shell::new();
    for (arguments, status, words) in [
        ("hypersphere", 2, "hypercube, alltoallv"),
        ("all_reduce -b 128B", 2, "K, M or G"),
        ("all_reduce -g 0", 2, "from 1"),
        ("all_reduce -n 0", 2, "from 1"),
        ("all_reduce -Q 1", 2, "-Q"),
        ("all_reduce --sizes 1K -b 8", 2, "--sizes"),
        ("all_reduce -D 1", 1, "-R 2"),
        ("all_reduce -e 1M", 1, "is above -e"),
        ("all_reduce -b 8 -i 0", 1, "-i 0"),
        ("all_reduce --sizes 999999G", 1, "memory allows"),
        (
            "all_reduce --sizes 8 -J absent/out.json",
            1,
            "absent/out.json",
        ),
        ("all_reduce --backend cuda", 1, "needs a GPU"),
        ("reduce -g 2 -r 2", 1, "no rank"),
        ("all_reduce --schedule swap.xml", 1, "for all_gather"),
        ("all_gather --schedule swap.xml -g 3", 1, "for 2 ranks"),
    ] {
        shell.fails(&format!("bench {arguments}"), status, words);
    }
}
