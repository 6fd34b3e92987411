//! `show`, in the terminal and as a page.

use serde_json::{Value, json};

use crate::{SWAP, Shell, assert_has};

/// A folder with a ring of four ranks, and one file for each way to be refused.
fn with_schedules() -> Shell {
    let shell = Shell::new();
    let ring = shell.ok("gen ring all_reduce --ranks 4");
    shell.write("ring.xml", &ring);
    shell.write(
        "stuck.xml",
        &ring
            .replace(r#"type="s""#, r#"type="rrs""#)
            .replace(r#"type="r" srcbuf="i" srcoff="-1""#, r#"type="rcs""#),
    );
    shell.write_edited("wrong.xml", &ring, r#"type="rrcs""#, r#"type="rcs""#);
    shell.write_edited("unpaired.xml", &ring, r#"type="s""#, r#"type="nop""#);
    let pairs = shell.ok("gen allpairs all_reduce --ranks 3");
    shell.write_edited("racy.xml", &pairs, r#"depid="1""#, r#"depid="-1""#);
    shell.write("cut.xml", &SWAP[..200]);
    shell
}

#[test]
fn the_terminal_gets_the_figures_of_a_ring() {
    let text = with_schedules().ok("show ring.xml --size 4M");
    let lines: Vec<_> = (text.lines())
        .map(|line| Vec::from_iter(line.split_whitespace()).join(" "))
        .collect();
    for expected in [
        "ring.xml: ok",
        "Collective all_reduce",
        "Hops 6",
        "Connections 1 out and 1 in per rank",
        "Links 4, carrying 6 MiB each in a call of 4 MiB",
        "FIFO need 2 slots per connection",
        "1 - - 6 MiB -",
        "a value is rounded up to 3 times",
        "classes no chunks could be merged for taking the same route",
        "form long calls are cut into slices that follow each other through 7 stages",
    ] {
        assert!(
            lines.iter().any(|line| line == expected),
            "{expected}\n{text}"
        );
    }
}

#[test]
fn json_has_the_figures_of_the_text() {
    let shell = with_schedules();
    let show = |file: &str| -> Value {
        let outcome = shell.run(&format!(
            "show {file}.xml --size 4M --topology torus --json"
        ));
        assert_eq!(outcome.status, i32::from(file != "ring"));
        serde_json::from_str(&outcome.stdout).unwrap()
    };
    let ring = show("ring");
    let link = json!({ "from": 1, "to": 2, "chunks": 6, "bytes": 6_291_456.0 });
    for (pointer, expected) in [
        ("/verdict", json!("ok")),
        ("/numerics/roundings", json!(3)),
        ("/schedule/collective", json!("all_reduce")),
        ("/schedule/hops", json!(6)),
        ("/schedule/fifo_slots", json!({ "small": 2, "large": 2 })),
        ("/schedule/per_rank/3/connections_out", json!(1)),
        ("/traffic/links/1", link),
        ("/graph/vertices/3", json!("GPU 3")),
        ("/passes/0/name", json!("classes")),
    ] {
        assert_eq!(ring.pointer(pointer), Some(&expected), "{pointer}");
    }
    let (racy, cut) = (show("racy"), show("cut"));
    assert_eq!(racy["schedule"]["ranks"], 3);
    assert!(racy["schedule"]["hops"].is_null() && cut["schedule"].is_null());
}

#[test]
fn many_ranks_get_their_busiest_links() {
    let shell = Shell::new();
    shell.write("a.xml", &shell.ok("gen allpairs alltoall --ranks 32"));
    let text = shell.ok("show a.xml");
    assert_has(&text, &["and 984 more links of up to 32 KiB"]);
}

#[test]
fn a_refused_file_gets_its_verdict_and_still_a_page() {
    let shell = with_schedules();
    for file in ["stuck", "wrong", "unpaired", "racy", "cut"] {
        let outcome = shell.run(&format!("show {file}.xml --html {file}.html"));
        assert_eq!(outcome.status, 1, "{file}");
        let verdict = shell.run(&format!("check {file}.xml")).stdout;
        assert!(outcome.stdout.starts_with(&verdict));
        assert!(shell.path(&format!("{file}.html")).exists());
    }
    shell.fails(
        "show ring.xml --html no/page.html",
        1,
        "cannot write no/page.html",
    );
}

mod chromium {
    use super::*;

    /// Helpers that act as a reader would, through the mouse and the pixels.
    const READER: &str = r#"
      const text = (id) => document.getElementById(id).textContent;
      const click = (board, box) => {
        board.reveal(box);
        const [corner, view] = [board.canvas.getBoundingClientRect(), board.view];
        const [clientX, clientY] = [corner.x + box.x + box.width / 2 - view.x, corner.y + box.y + box.height / 2 - view.y];
        board.canvas.dispatchEvent(new MouseEvent("click", { clientX, clientY }));
      };
      const shows = (board, name) => {
        const { data } = board.canvas.getContext("2d").getImageData(0, 0, board.canvas.width, board.canvas.height);
        const wanted = parseInt(colour(name).slice(1), 16);
        return data.some((red, at) => at % 4 === 0 && data[at + 3] === 255 && (red << 16 | data[at + 1] << 8 | data[at + 2]) === wanted);
      };
      const listed = () => [...document.querySelectorAll("ol li")].map((item) => item.textContent);
    "#;

    #[track_caller]
    fn look_at(shell: &Shell, file: &str, probe: &str) -> Value {
        shell.run(&format!("show {file} --html page.html"));
        shell.browse("page.html", &format!("{READER}{probe}"))
    }

    #[test]
    #[ignore = "needs Chromium"]
    fn a_click_on_a_chunk_or_a_step_follows_its_path() {
        let probe = r#"
          const before = [text("verdict"), shows(timeline, "sum"), shows(timeline, "bad"), shows(boards[2], "send")];
          click(chunks, chunks.rectangle(1, 0));
          const output = [text("chosen"), listed()];
          click(timeline, timeline.rectangle(steps[0]));
          return [before, output, listed().length];"#;
        let path = [
            "Rank 1: send i[0]",
            "Rank 2: send received + i[0]",
            "Rank 3: send received + i[0]",
            "Rank 0: o[0] = received + i[0], and send it",
            "Rank 1: o[0] = received, and send it",
        ];
        let caption = "Rank 1's o[0] is made by 5 steps, out of place";
        let expected = json!([["ok", true, false, true], [caption, path], 7]);
        assert_eq!(look_at(&with_schedules(), "ring.xml", probe), expected);
    }

    #[test]
    #[ignore = "needs Chromium"]
    fn faults_are_marked() {
        let shell = with_schedules();
        let probe = r#"return [
          text("verdict"),
          [...faultySteps].map((step) => step.rank.id).sort().join(""),
          shows(timeline, "bad"),
          chunks && shows(chunks, "bad"),
        ];"#;
        for (file, expected) in [
            ("stuck.xml", json!(["deadlock", "0123", true, false])),
            ("racy.xml", json!(["race", "00", true, false])),
            ("wrong.xml", json!(["wrong-result", "0123", true, true])),
            ("unpaired.xml", json!(["malformed", "1", true, null])),
        ] {
            assert_eq!(look_at(&shell, file, probe), expected, "{file}");
        }
    }

    #[test]
    #[ignore = "needs Chromium"]
    fn sixty_four_ranks_fit_and_unfold() {
        let shell = Shell::new();
        shell.write("a.xml", &shell.ok("gen allpairs all_reduce --ranks 64"));
        let probe = r#"
          const fits = [timeline.box.scrollHeight <= timeline.box.clientHeight, document.body.scrollWidth <= innerWidth];
          click(chunks, chunks.rectangle(63, 62));
          const chosen = text("chosen");
          document.getElementById("fold").click();
          click(timeline, timeline.rectangle(steps.at(-1)));
          return [fits, chosen, choice.step === steps.at(-1), timeline.canvas.height < innerHeight];"#;
        let found = look_at(&shell, "a.xml", probe);
        assert!(
            found[1]
                .as_str()
                .unwrap()
                .starts_with("Rank 63's o[62] is made by"),
            "{found}"
        );
        assert_eq!(found, json!([[true, true], found[1], true, true]));
    }

    #[test]
    #[ignore = "needs Chromium"]
    fn names_and_messages_stay_text() {
        let name = "</title></script><img src=x onerror=alert(1)>\"é&amp;";
        let quoted = name
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('"', "&quot;");
        let shell = Shell::new();
        shell.write_edited("<b>.xml", SWAP, "name=", &format!("name=\"{quoted}\" was="));
        shell.write_edited("bad.xml", SWAP, "coll=", "coll='&lt;img><img>' was=");
        let probe = r#"return [document.title, document.querySelector("h1").textContent, document.querySelector("img, b")];"#;
        assert_eq!(look_at(&shell, "<b>.xml", probe), json!([name, name, null]));
        assert_eq!(
            look_at(&shell, "bad.xml", probe),
            json!(["bad.xml", "bad.xml", null])
        );
    }
}
