//! Text from a schedule, or from its file's name, stays text.

use std::fs;

use oxccl::algorithms::{Algorithm, load, xml};
use oxccl::{Collective, Communicator, ScheduleSource, Settings, tools};
use oxccl_tests::{Case, built_in};

const ODD: &str = "a\n#error odd\r\u{1b}[2J\"";
const ESCAPED: &str = r#"a\n#error odd\r\u{1b}[2J""#;

fn with_file(source: ScheduleSource) -> Result<Vec<Communicator>, oxccl::Error> {
    let mut settings = Settings::default();
    settings.schedules = vec![source];
    Communicator::on_host(2, &settings)
}

#[test]
fn names_reach_neither_cuda_nor_a_line_of_their_own() {
    let folder = tempfile::tempdir().unwrap();
    let (path, ring) = (
        folder.path().join(ODD),
        built_in(Algorithm::Ring, Collective::AllReduce, 2, 0),
    );
    let text = xml::write(ring.schedule()).replacen("name=\"", "name=\"*/&#10;#error odd ", 1);
    fs::write(&path, text).unwrap();
    let named = load(&path).unwrap();
    assert!(named.schedule().name.contains("\n#error"));
    let emit = |schedule| tools::emit(schedule, tools::Variant::default());
    assert_eq!(emit(&named), emit(&ring));

    let ranks = with_file(ScheduleSource::File(path.clone())).unwrap();
    let choice = ranks[0].explain(&Case::new(Collective::AllReduce, 64).call(0));
    assert_eq!(choice.unwrap().algorithm, ESCAPED);

    fs::write(&path, "<algo\u{1b}[2J/>").unwrap();
    let config = folder.path().join("config.xml");
    let entry = r#"<msccl_algos><load path="absent&#10;#error odd"/></msccl_algos>"#;
    fs::write(&config, entry).unwrap();
    for source in [ScheduleSource::File(path), ScheduleSource::Config(config)] {
        let message = with_file(source).err().unwrap().to_string();
        assert!(message.contains(r"\n#error odd"), "{message}");
        assert!(
            !message.contains("\n#error") && !message.contains('\u{1b}'),
            "{message:?}"
        );
    }
}
