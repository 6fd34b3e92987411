//! Plans from MSCCL++'s compiler, in the folder that `OXCCL_PLANS` names.

use std::path::PathBuf;
use std::{env, fs};

use oxccl_algorithms::{Rank, load, verify, xml};

#[test]
#[ignore = "needs OXCCL_PLANS"]
fn verdicts_match_the_index_and_the_xml_means_the_same() {
    let folder = PathBuf::from(env::var_os("OXCCL_PLANS").expect("OXCCL_PLANS is not set"));
    let index = fs::read_to_string(folder.join("INDEX.tsv")).unwrap();
    let rows = index.lines().filter(|row| !row.starts_with('#'));
    let rows = Vec::from_iter(rows.map(|row| Vec::from_iter(row.split('\t'))));
    let column = |name| rows[0].iter().position(|&title| title == name).unwrap();
    assert!(rows.len() > 1);
    for row in &rows[1..] {
        let [file, verdict] = ["file", "verdict"].map(|name| row[column(name)]);
        match load(&folder.join(file)) {
            Err(refusal) => assert_eq!(refusal.verdict().to_string(), verdict, "{refusal}"),
            Ok(verified) => {
                let remarks = Vec::from_iter(verified.remarks().iter().map(ToString::to_string));
                let found = match &remarks[..] {
                    [] => "ok",
                    [only] if only.contains("needs NVLS") => "needs-nvls",
                    _ => panic!("{remarks:?}"),
                };
                assert_eq!(found, verdict, "{file}");
                assert!(matches!(verified.root(), None | Some(Rank(0))), "{file}");
                let rewritten = verify(xml::read(&xml::write(verified.schedule())).unwrap());
                assert_eq!(rewritten.unwrap().dataflow(), verified.dataflow(), "{file}");
            }
        }
    }
}
