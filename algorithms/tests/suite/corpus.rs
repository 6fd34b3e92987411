//! Files from other producers, in the folder that `OXCCL_CORPUS` names.

use std::path::PathBuf;
use std::{env, fs};

use oxccl_algorithms::tools::fifo_slots;
use oxccl_algorithms::{Rank, load, verify, xml};

#[test]
#[ignore = "needs OXCCL_CORPUS"]
fn verdicts_and_roots_match_the_index() {
    let folder = PathBuf::from(env::var_os("OXCCL_CORPUS").expect("OXCCL_CORPUS is not set"));
    let index = fs::read_to_string(folder.join("index.tsv")).unwrap();
    let rows: Vec<Vec<_>> = index.lines().map(|row| row.split('\t').collect()).collect();
    let column = |name| rows[0].iter().position(|&title| title == name).unwrap();
    assert!(rows.len() > 1);
    for row in &rows[1..] {
        let [file, verdict, note] = ["file", "verdict", "note"].map(|name| row[column(name)]);
        match load(&folder.join(file)) {
            Err(refusal) => {
                assert_eq!(refusal.verdict().to_string(), verdict, "{refusal}");
                let is_hinted = refusal.to_string().contains("MSCCLang");
                assert_eq!(is_hinted, note.contains("replication"), "{refusal}");
            }
            Ok(verified) => {
                assert_eq!("ok", verdict, "{file}");
                let root = note.split("; ").find_map(|part| part.strip_prefix("root="));
                let root = root.map(|root| Rank(root.parse().unwrap()));
                assert_eq!(verified.root(), root, "{file}");
                let [small, large] = [u32::MAX, 1].map(|chunks| fifo_slots(&verified, chunks));
                assert!(
                    note.contains(&format!("fifo={small}/{large}")),
                    "{file}: {small}/{large}"
                );
                let rewritten = verify(xml::read(&xml::write(verified.schedule())).unwrap());
                assert_eq!(rewritten.unwrap().dataflow(), verified.dataflow(), "{file}");
            }
        }
    }
}
