//! What a file holds beyond the format: other spellings, unknown names, and `<copy>`.

use std::fs;

use oxccl_algorithms::{Refusal, SizeRange, Verdict, Verified, load, xml};

use crate::fixture::{PAIR, check, edited, sketch};
use crate::meaning::formulas;

fn loaded(text: &str) -> Result<Verified, Refusal> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    load(file.path())
}

fn remarks(text: &str) -> Vec<String> {
    let verified = loaded(text).unwrap();
    assert!(verified.notes().starts_with(verified.remarks()));
    let remarks = verified.remarks().iter();
    remarks.map(|it| it.without_path().to_string()).collect()
}

/// Rank 0 sends its first output chunk to rank 1, and has `extra` in its `<gpu>`, on line 6.
fn custom(extra: &str) -> String {
    let header = "coll='custom' nchunksperloop='2' inplace='0'";
    let text = sketch(header, &[&["1 -1 0: s o0 -"], &["-1 0 0: r - o1"]]);
    text.replacen("</gpu>", &format!("{extra}</gpu>"), 1)
}

#[test]
fn names_count_whatever_their_case_underscores_and_hyphens() {
    for (min, max) in [("minbytes", "maxbytes"), ("MIN_BYTES", "Max-Bytes")] {
        let bounds = format!("{min}='8' {max}='4096'");
        let sizes = SizeRange {
            min: 8,
            max: Some(4095),
        };
        let verified = loaded(&PAIR.replace("<algo", &format!("<algo {bounds}"))).unwrap();
        assert_eq!(
            (verified.schedule().sizes, verified.notes()),
            (sizes, &[][..])
        );
        let text = format!("<MSCCL_ALGOS><Load Path='a' {bounds}/></MSCCL_ALGOS>");
        let config = xml::read_config(&text).unwrap();
        assert_eq!((config.entries[0].sizes, config.remarks), (sizes, vec![]));
    }
    let upper = PAIR.to_uppercase().replace("PAIR", "pair");
    assert_eq!(loaded(&upper), loaded(PAIR));
}

#[test]
fn of_two_spellings_the_format_s_own_counts() {
    for both in ["maxbytes='9' maxBytes='65'", "maxBytes='65' maxbytes='9'"] {
        let text = PAIR.replace("<algo", &format!("<algo {both}"));
        assert_eq!(xml::read(&text).unwrap().sizes.max, Some(64));
        let said = "line 1: the attribute \"maxbytes\" of <algo> is ignored, since it has maxBytes";
        assert_eq!(remarks(&text), [said]);
        let text = format!("<msccl_algos><load path='a' {both}/></msccl_algos>");
        assert_eq!(
            xml::read_config(&text).unwrap().entries[0].sizes.max,
            Some(8)
        );
    }
}

#[test]
fn what_producers_write_and_nothing_reads_gets_no_remark() {
    let header = "<algo redop='nop' maxcount='1' nthreadblocks='2' xmlns='urn:x'";
    let text = (PAIR.replace("<algo", header)).replace("<step", "<step algostep='0'");
    assert_eq!(loaded(&text), loaded(PAIR));
}

#[test]
fn all_else_that_a_schedule_ignores_gets_one() {
    for (old, new, expected) in [
        (
            "<algo",
            "<algo maxByte='9'",
            "1: the attribute \"maxByte\" of <algo> is ignored; did you mean `maxBytes`?",
        ),
        (
            "<algo",
            "<algo root='1'",
            "1: the attribute \"root\" of <algo> is ignored",
        ),
        (
            "<algo",
            "<algo redop='max'",
            "1: redop is ignored: each call names its operator",
        ),
        (
            "<step",
            "<step why='x'",
            "4: the attribute \"why\" of <step> is ignored (here and 4 more)",
        ),
        (
            "</algo>",
            "<about>a <b/></about></algo>",
            "17: the element \"about\" in <algo> is ignored",
        ),
        (
            "</algo>",
            "=======\n</algo>",
            "17: the text \"=======\" in <algo> is ignored",
        ),
        (
            "\"1\"/>",
            "\"1\"><wait/></step>",
            "5: the element \"wait\" in <step> is ignored",
        ),
        (
            "s=\"0\" type=\"s",
            "s=\"2\" type=\"s",
            "5: `s` is lower than the step's before, but steps run in file order (here and 1 more)",
        ),
    ] {
        let text = PAIR.replace(old, new);
        assert_eq!(remarks(&text), [format!("line {expected}")]);
        assert_eq!(
            check(&text).unwrap().dataflow(),
            check(PAIR).unwrap().dataflow()
        );
    }
}

#[test]
fn so_does_all_that_a_config_file_ignores() {
    let text = "<msccl_algos version='2'>
        <load path='a' protocol='LL' direct='1'/>
        <laod path='b'/>
        <load path='c' minbytes='8' maxbytes='8'><load path='d'/></load>
        load path='e'/>
    </msccl_algos>";
    let config = xml::read_config(text).unwrap();
    assert_eq!(config.entries.len(), 2);
    assert_eq!(
        Vec::from_iter(config.remarks.iter().map(ToString::to_string)),
        [
            "line 1: the attribute \"version\" of <msccl_algos> is ignored",
            "line 2: the attribute \"protocol\" of <load> is ignored; did you mean `proto`?",
            "line 2: direct is ignored without blocks",
            "line 3: the element \"laod\" in <msccl_algos> is ignored; did you mean `load`?",
            "line 4: no size lies between minbytes and maxbytes, which is exclusive",
            "line 4: the element \"load\" in <load> is ignored",
            "line 5: the text \"load path='e'/>\" in <msccl_algos> is ignored",
        ]
    );
}

#[test]
fn a_refusal_names_what_was_ignored() {
    let refusal = loaded(&edited(&[(8, "<step", "<setp")])).unwrap_err();
    assert_eq!(refusal.verdict(), Verdict::WrongResult);
    let said = ":8: the element \"setp\" in <tb> is ignored; did you mean `step`?";
    assert!(refusal.to_string().ends_with(said), "{refusal}");
}

#[test]
fn a_custom_schedule_runs_its_copies_first() {
    let text = custom("<copy i_off='1' o_off='0'/>");
    let rewritten = xml::write(&xml::read(&text).unwrap());
    for text in [&text, &rewritten] {
        let flow = formulas(check(text).unwrap().dataflow());
        assert_eq!(flow, [["r0i1", "-"], ["-", ">r0i1"]]);
    }
    assert!(remarks(&text)[0].starts_with("each <copy> becomes a cpy step"));
}

#[test]
fn a_custom_schedule_cannot_lose_a_step() {
    let step = "type='cpy' srcbuf='i' srcoff='0' dstbuf='o' dstoff='1' cnt='1'";
    for lost in [
        "<copy i_off='2' o_off='0'/>".into(),
        "<copy from='0' to='0'/>".into(),
        "<cpy i_off='0' o_off='0'/>".into(),
        format!("<block><step {step}/></block>"),
        format!("step {step}/>"),
    ] {
        let refusal = check(&custom(&lost)).unwrap_err();
        let said = "line 6: this names chunks but is no step";
        assert!(refusal.to_string().starts_with(said), "{refusal}");
    }
    assert_eq!(remarks(&custom("<about>srcoff is 0</about>")).len(), 1);
}

#[test]
fn copies_that_a_collective_does_without_get_a_note() {
    let verified = check(&edited(&[(2, ">", "><copy i_off='0' o_off='0'/>")])).unwrap();
    let notes = Vec::from_iter(verified.notes().iter().map(ToString::to_string));
    assert_eq!(
        notes,
        ["its <copy> elements are ignored, as in MSCCL's runtimes"]
    );
}
