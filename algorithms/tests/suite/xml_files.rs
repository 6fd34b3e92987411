//! Reading and writing.

use std::fs;

use oxccl_algorithms::xml::{self, ConfigEntry};
use oxccl_algorithms::{Collective, Protocol, SizeRange, Verdict, load};

use crate::fixture::{PAIR, edited};

const CONFIG: &str = r#"<msccl_algos>
  <load path="my ring (é).xml" minbytes="1" maxbytes="64" proto="LL128"/>
  <load path="tree.xml"/>
</msccl_algos>"#;

fn rewritten(text: &str) -> String {
    xml::write(&xml::read(text).unwrap())
}

#[track_caller]
fn assert_unusable(text: &str, expected: &str) {
    let message = xml::read(text).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

fn with_header(attributes: &str) -> String {
    edited(&[(1, "<algo", &format!("<algo {attributes}"))])
}

/// `text` in other layouts that XML allows. Its empty elements are called `leaf`.
fn as_saved(text: &str, leaf: &str) -> [String; 9] {
    [
        format!("<?xml version='1.0' encoding='UTF-8'?>\n<!DOCTYPE x>\n{text}"),
        format!("\u{feff}{text}"),
        format!(
            "<!-- é -->\n{}\n<!-- end -->\n\n",
            text.replace("/>", "/><!-- <x> -->")
        ),
        text.replace('\n', "\r\n").replace("  ", "\t"),
        text.replace('\n', ""),
        text.replace("\" ", "\"\n ").replace('=', " = "),
        text.replace('"', "'"),
        text.replace("/>", &format!("></{leaf}>")),
        text.replace("\"1\"", "\" 1 \""),
    ]
}

#[test]
fn config_files_as_people_save_them_read_the_same() {
    let clean = xml::read_config(CONFIG).unwrap().entries;
    assert_eq!(clean.len(), 2);
    let other_cases = CONFIG.replace("LL128", "ll128").replace("bytes", "Bytes");
    for text in as_saved(CONFIG, "load").into_iter().chain([other_cases]) {
        assert_eq!(xml::read_config(&text).unwrap().entries, clean, "{text}");
    }
}

#[test]
fn an_unusable_config_file_is_explained() {
    for (text, expected) in [
        (String::new(), "the file is empty"),
        (CONFIG[..40].into(), "line 2: the file is cut off"),
        (
            format!("{CONFIG}\nTraceback"),
            "line 5: text follows the XML",
        ),
        (PAIR.into(), "a schedule and not a config file"),
        (CONFIG.replace("path", "file"), "lacks the attribute `path`"),
        (CONFIG.replace("64", "64K"), "is not a whole number"),
        (CONFIG.replace("LL128", "LL64"), "is not one of LL, "),
    ] {
        let message = xml::read_config(&text).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_file_cut_anywhere_is_said_to_be_cut_off() {
    for end in 1..PAIR.trim_end().len() {
        assert_unusable(&PAIR[..end], "the file is cut off");
    }
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let lines: Vec<_> = PAIR.lines().collect();
    let reordered =
        [0..1, 10..16, 1..2, 6..9, 2..6, 9..10, 16..17].map(|run| lines[run].join("\n"));
    for text in as_saved(PAIR, "step").into_iter().chain([
        PAIR.replace("\"0\"", "\"0x0\""),
        edited(&[(2, "s_chunks=\"1\"", ""), (11, "s_chunks=\"0\"", "")]),
        edited(&[(1, "\"LL\"", "\"ll\""), (1, "allreduce", "All_Reduce")]),
        edited(&[
            (1, "ngpus=\"2\"", ""),
            (1, "nchannels=\"1\"", "redop=\"nop\""),
        ]),
        edited(&[(2, ">", "><copy i_off='0' o_off='0'/><extra><tb/></extra>")]),
        edited(&[(2, "i_chunks=\"1\"", "i_chunks=\"77\"")]),
        edited(&[(4, "dstbuf=\"s\" dstoff=\"0\"", "dstbuf=\"?\" dstoff=\"-9\"")]),
        edited(&[(4, "deps=\"-1\"", "deps=\"12\"")]),
        reordered.join("\n"),
    ]) {
        assert_eq!(rewritten(&text), rewritten(PAIR), "{text}");
    }
}

#[test]
fn steps_know_their_lines() {
    let schedule = xml::read(&format!("\u{feff}\r\n{}", PAIR.replace('\n', "\r\n"))).unwrap();
    let block = &schedule.programs[1].blocks[0];
    assert_eq!((block.line, block.steps[1].line), (13, 15));
}

#[test]
fn size_bounds_follow_the_dialect() {
    for (attributes, min, max, out_of_place) in [
        ("", 0, None, false),
        ("minBytes='8' maxBytes='0'", 8, None, false),
        ("maxBytes='1024'", 0, Some(1023), false),
        ("maxBytes='1024' outofplace='1'", 0, Some(1024), true),
        (
            "minBytes='010' maxBytes='0x10' outofplace='0'",
            8,
            Some(16),
            false,
        ),
    ] {
        let text = with_header(attributes);
        for text in [rewritten(&text), text] {
            let schedule = xml::read(&text).unwrap();
            assert_eq!(schedule.sizes, SizeRange { min, max }, "{attributes}");
            assert_eq!(schedule.out_of_place, out_of_place, "{attributes}");
        }
    }
}

#[test]
fn both_spellings_of_reduce_scatter_are_read() {
    for name in ["reduce_scatter", "reducescatter"] {
        let schedule = xml::read(&edited(&[(1, "allreduce", name)])).unwrap();
        assert_eq!(schedule.collective, Collective::ReduceScatter);
    }
}

#[test]
fn a_name_stays_text_on_one_line() {
    let mut schedule = xml::read(PAIR).unwrap();
    schedule.name = "\"/><gpu> & é\nend".into();
    let read = xml::read(&xml::write(&schedule)).unwrap();
    assert_eq!(read.name, "\"/><gpu> & é end");
}

#[test]
fn an_unusable_file_is_explained() {
    let nested = format!("{}{}", PAIR.lines().next().unwrap(), "<a>".repeat(500_000));
    for (text, expected) in [
        (" \n".into(), "the file is empty"),
        (PAIR[..300].into(), "line 4: the file is cut off here"),
        (
            PAIR.replace("</algo>", ""),
            "<algo> of line 1 is never closed",
        ),
        (
            format!("{PAIR}Rank 1 is wrong\n"),
            "line 18: text follows the XML",
        ),
        (
            format!("{PAIR}{PAIR}"),
            "line 18: a second top-level element",
        ),
        ("{\"algo\": 1}".into(), "line 1: this is not XML"),
        ("<msccl_algos/>".into(), "this is a config file"),
        ("<html/>".into(), "but must be <algo>"),
        (nested, "nested more than 64 deep"),
        (with_header("inplace='0'"), "is given twice"),
        (with_header("maxBytes='1MB'"), "is not a whole number"),
        (with_header("maxBytes='09'"), "a leading 0 means octal"),
    ] {
        assert_unusable(&text, expected);
    }
    for (line, old, new, expected) in [
        (6, "tb", "gpu", "line 6: this is not valid XML"),
        (1, "coll=", "kind=", "lacks the attribute `coll`"),
        (1, "inplace=", "x=", "lacks the attribute `inplace`"),
        (1, "allreduce", "send", "is not one of allreduce, "),
        (1, "\"2\"", "\"3\"", "with its 2 <gpu> elements"),
        (2, ">", "><step/>", "<step> cannot be directly inside <gpu>"),
        (7, "id=\"1", "id=\"0", "line 7: a second <tb> has id 0"),
        (11, "id=\"1", "id=\"2", "but none has id 1"),
        (4, "type=\"s", "type=\"ra", "line 4: type=\"ra\" of <step>"),
        (4, "srcoff=\"0", "srcoff=\"-1", "is negative"),
        (4, "cnt=\"1", "cnt=\"9999999999", "is above the limit"),
        (4, "srcoff=\"0", "srcoff=\"9999999999", "is too large"),
        (4, "hasdep=\"0", "hasdep=\"2", "is neither 0 nor 1"),
    ] {
        assert_unusable(&edited(&[(line, old, new)]), expected);
    }
}

#[test]
fn one_reading_finds_every_missing_and_unusable_attribute() {
    let text = edited(&[
        (1, "coll=", "col="),
        (1, "proto=\"LL\"", ""),
        (3, "id=\"0\" send=\"1\"", ""),
        (8, "srcbuf=\"s\" srcoff=\"0\"", ""),
        (14, "cnt=\"1", "cnt=\"one"),
    ]);
    let expected = "line 1: <algo> lacks the attribute `coll`
line 1: <algo> lacks the attribute `proto`
line 3: <tb> lacks the attribute `id`
line 3: <tb> lacks the attribute `send`
line 4: <step> lacks the attribute `hasdep` (here and 3 more)
line 8: <step> lacks the attribute `srcbuf`
line 8: <step> lacks the attribute `srcoff`
line 14: cnt=\"one\" of <step> is not a whole number
line 1: the attribute \"col\" of <algo> is ignored; did you mean `coll`?";
    let error = xml::read(&text.replace("hasdep=\"0\"", "")).unwrap_err();
    assert_eq!(error.to_string(), expected);

    let config = CONFIG.replace("path=\"tree.xml\"", "").replace("64", "");
    let expected = "line 2: maxbytes=\"\" of <load> is not a whole number
line 3: <load> lacks the attribute `path`";
    assert_eq!(xml::read_config(&config).unwrap_err().to_string(), expected);
}

#[test]
fn a_long_file_with_many_faults_gets_a_short_explanation() {
    let ranks = (0..200_000).map(|rank| format!("<gpu id='x{rank}'/>"));
    let text = PAIR.replace("</algo>", &(String::from_iter(ranks) + "</algo>"));
    let message = xml::read(&text).unwrap_err().to_string();
    assert_eq!(message.lines().count(), 34);
    assert!(message.ends_with("the rest of the file was not read"));
}

#[test]
fn an_edit_of_a_config_file_changes_only_the_entries_that_it_replaces() {
    let old = xml::read_config(CONFIG).unwrap().entries;
    let new = [ConfigEntry {
        path: "new.xml".into(),
        ..ConfigEntry::default()
    }];
    let tag = r#"<load path="new.xml" minbytes="0"/>"#;
    for text in as_saved(CONFIG, "load") {
        let is_closed = text.contains("/>");
        let edited = xml::edit_config(&text, &new, |entry| *entry == old[1]).unwrap();
        let expected = match is_closed {
            true => [&old[..1], &new].concat(),
            false => [&new, &old[..]].concat(),
        };
        assert_eq!(xml::read_config(&edited).unwrap().entries, expected);
        assert_eq!(edited.matches("<!--").count(), text.matches("<!--").count());
        assert_eq!(xml::edit_config(&text, &[], |_| false).unwrap(), text);
    }
    let windows = format!("\u{feff}{}", CONFIG.replace('\n', "\r\n"));
    assert_eq!(
        xml::edit_config(&windows, &new, |_| true).unwrap(),
        format!("\u{feff}<msccl_algos>\r\n  {tag}\r\n</msccl_algos>")
    );
    assert_eq!(
        xml::edit_config("<msccl_algos a='b' /><!-- c -->", &new, |_| true).unwrap(),
        format!("<msccl_algos a='b' >\n  {tag}\n</msccl_algos><!-- c -->")
    );
}

#[test]
fn a_config_file_lists_paths_sizes_and_protocols() {
    let text = "<msccl_algos>
        <load path='a &amp; b.xml' minbytes='16' maxbytes='64' proto='LL128'/>
        <load path='c&d.xml' minBytes='64' maxBytes='128'/>
        <load path='e.xml' maxbytes='-1'/>
    </msccl_algos>";
    let entry = |path: &str, min, max, protocol| ConfigEntry {
        path: path.into(),
        sizes: SizeRange { min, max },
        protocol,
        ..ConfigEntry::default()
    };
    let expected = [
        entry("a & b.xml", 16, Some(63), Some(Protocol::Ll128)),
        entry("c&d.xml", 64, Some(127), None),
        entry("e.xml", 0, None, None),
    ];
    assert_eq!(xml::read_config(text).unwrap().entries, expected);
    assert_eq!(
        xml::read_config(&xml::write_config(&expected))
            .unwrap()
            .entries,
        expected
    );
}

#[test]
fn loading_puts_the_path_in_every_finding() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my schedule é.xml");
    let assert_refused = |verdict, after_path: &str| {
        let refusal = load(&path).unwrap_err();
        assert_eq!(refusal.verdict(), verdict);
        let start = format!("{}{after_path}", path.display());
        assert!(refusal.to_string().starts_with(&start), "{refusal}");
    };
    assert_refused(Verdict::Unreadable, ": cannot read the file");
    fs::write(&path, edited(&[(5, "hasdep=\"1", "hasdep=\"0")])).unwrap();
    assert_refused(Verdict::Deadlock, ":8: rank 0 block 1 step 0");
    let utf16 = format!("\u{feff}{PAIR}");
    fs::write(
        &path,
        Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes)),
    )
    .unwrap();
    assert_refused(Verdict::Malformed, ":1: this is not UTF-8");
    fs::File::create(&path).unwrap().set_len(3 << 30).unwrap();
    assert_refused(Verdict::Malformed, ": cannot read the file: it is larger");
}
