//! What `compare` can do, and says that it cannot, without a GPU.

use serde_json::json;

use crate::Shell;
use crate::bench::rows;

#[test]
fn it_names_all_that_is_missing_and_how_to_get_it() {
    let shell = Shell::new();
    for words in [
        "needs an NVIDIA GPU",
        "needs stock NCCL",
        "absent.so",
        "pip install",
    ] {
        shell.fails("compare all_reduce -g 2 --nccl absent.so", 1, words);
    }
    shell.fails("compare all_reduce --nccl swap.xml", 1, "needs stock NCCL");
    shell.fails("compare all_reduce --nccl .", 1, "libnccl.so.2");
}

#[test]
fn it_refuses_what_nccl_cannot_do() {
    let shell = Shell::new();
    shell.fails("compare all_reduce --backend host", 1, "only on GPUs");
    shell.fails("compare custom --schedule accumulate.xml", 1, "custom");
}

/// A name that would be markup, if a page let it.
const MARKUP: &str = "<img\"'&amp;>.xml";

fn two_schedules(more: &str) -> (Shell, String) {
    let shell = Shell::new();
    shell.write(MARKUP, &shell.ok("gen ring all_gather --ranks 2"));
    let files = format!("--schedule swap.xml --schedule {MARKUP}");
    let table = shell.ok(&format!(
        "compare all_gather {files} --sizes 8,1K,64K -n 2 --rounds 3 {more}"
    ));
    (shell, table)
}

#[test]
fn several_schedules_are_compared_without_nccl() {
    let (shell, table) = two_schedules("--placement out -J out.json");
    let rows = rows(&table);
    let ran: Vec<_> = rows[2..]
        .iter()
        .map(|row| (row[0], row[8], row[10]))
        .collect();
    let both = |size| [(size, "0", "swap.xml"), (size, "0", MARKUP)];
    assert_eq!(ran, [both("1024"), both("65536")].concat());
    let report = shell.json("out.json");
    let lines = &report["results"][2]["out_of_place"]["schedules"];
    let number = |line: usize, key| lines[line][key].as_f64().unwrap();
    assert!((number(1, "ratio") * number(1, "time") / number(0, "time") - 1.0).abs() < 1e-9);
    let mean = &report["geometric_mean"]["out_of_place"]["schedules"][0];
    assert_eq!(
        (&mean["schedule"], &mean["rows"]),
        (&json!(MARKUP), &json!(2))
    );

    shell.write("three.xml", &shell.ok("gen ring all_gather --ranks 3"));
    for (command, more, words) in [
        ("compare", "three.xml", "three.xml is for 3 ranks, not 2"),
        ("compare", "swap.xml --best", "leave out --best"),
        ("compare", "swap.xml --html absent/page", "absent/page"),
        ("compare", "swap.xml --html page -C 1", "leave out -C"),
        ("bench", "swap.xml", "takes one --schedule"),
    ] {
        shell.fails(
            &format!("{command} all_gather --schedule swap.xml --schedule {more}"),
            1,
            words,
        );
    }
}

mod chromium {
    use super::*;

    #[test]
    #[ignore = "needs Chromium"]
    fn the_picture_has_one_scale_for_its_charts_and_keeps_names_as_text() {
        let mark = |bytes, value| json!({ "bytes": bytes, "value": value, "spread": [value, value], "tip": "" });
        let panels = [1, 100].map(|time| json!(["", [[mark(8, time), mark(64, 10 * time)]]]));
        let shell = Shell::new();
        let picture = json!({ "title": MARKUP, "labels": [MARKUP], "panels": panels });
        shell.write("points", &picture.to_string());
        let svg = shell.script("oxccl chart < points").success();
        shell.write("page.html", &format!("<head></head><body>{svg}"));
        let probe = "
            const boxes = [...document.querySelectorAll('circle')].map((it) => it.getBoundingClientRect());
            const rises = boxes.slice(1).map((it, index) => it.x > boxes[index].x && it.y < boxes[index].y);
            return [document.querySelector('.title').textContent, rises];";
        let expected = json!([MARKUP, [true, true, true]]);
        assert_eq!(shell.browse("page.html", probe), expected);
    }

    #[test]
    #[ignore = "needs Chromium"]
    fn the_page_draws_every_point_and_keeps_names_as_text() {
        let (shell, _) = two_schedules("--html page.html");
        let probe = "
            const all = (selector) => [...document.querySelectorAll(selector)];
            const isInside = (circle) => {
                const [a, b] = [circle, circle.closest('svg')].map((it) => it.getBoundingClientRect());
                return a.width > 0 && a.left > b.left && a.right < b.right && a.bottom < b.bottom;
            };
            return {
                charts: all('svg').length,
                points: all('circle').filter(isInside).length,
                rows: all('tbody th').map((it) => it.textContent),
                legend: all('.legend b').slice(0, 2).map((it) => it.textContent),
                images: all('img').length,
                hasHardware: document.body.innerText.includes('2 ranks on 1 × CPU in '),
            };";
        let expected = json!({
            "charts": 4,
            "points": 16,
            "rows": ["1 KiB", "64 KiB", "1 KiB", "64 KiB"],
            "legend": ["swap.xml", MARKUP],
            "images": 0,
            "hasHardware": true,
        });
        assert_eq!(shell.browse("page.html", probe), expected);
    }
}
