//! Damaged files never panic, and those that are accepted are still right.

use oxccl_algorithms::{Collective, Verified, verify, xml};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::fixture::{PAIR, any_request, check, seeded};
use crate::meaning::formulas;

const VALUES: [&str; 18] = [
    "-1",
    "0",
    "1",
    "2",
    "3",
    "16777216",
    "4294967295",
    "",
    "i",
    "o",
    "s",
    "r",
    "rrc",
    "rcs",
    "re",
    "cpy",
    "nop",
    "gather",
];

/// For each output chunk, the initial chunks that it adds up.
fn terms(verified: &Verified) -> Vec<Vec<String>> {
    let sorted_terms = |formula: String| {
        let bare = formula.replace(['(', ')', '>'], "");
        let mut terms: Vec<_> = bare.split('+').map(String::from).collect();
        terms.sort();
        terms
    };
    let chunks = formulas(verified.dataflow()).into_iter().flatten();
    chunks.map(sorted_terms).collect()
}

fn purpose(verified: &Verified) -> (Collective, u32, Option<u32>) {
    let (schedule, root) = (verified.schedule(), verified.root());
    (schedule.collective, schedule.chunks, root.map(|r| r.0))
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn changed_attributes_are_refused_or_harmless(
        (algorithm, request) in any_request(4),
        changes in prop::collection::vec((any::<Index>(), select(&VALUES[..])), 1..3),
    ) {
        let original = verify(algorithm.generate(&request)?)?;
        let text = xml::write(original.schedule());
        let mut pieces: Vec<_> = text.split('"').collect();
        for (index, value) in changes {
            let attribute = index.index(pieces.len() / 2);
            pieces[2 * attribute + 1] = value;
        }
        match check(&pieces.join("\"")) {
            Err(refusal) => prop_assert!(!refusal.to_string().is_empty()),
            Ok(mutant) => prop_assert!(
                purpose(&mutant) != purpose(&original) || terms(&mutant) == terms(&original)
            ),
        }
    }

    #[test]
    fn spliced_text_is_refused_or_harmless(
        start in 0..PAIR.len(),
        length in 0..40usize,
        insert in "[<>/&;\"'=!?\\[\\] \n\u{feff}éa0-]{0,4}",
    ) {
        let rest = PAIR.get(start + length..).unwrap_or("");
        match check(&format!("{}{insert}{rest}", &PAIR[..start])) {
            Err(refusal) => prop_assert!(!refusal.to_string().is_empty()),
            Ok(mutant) => prop_assert_eq!(terms(&mutant), terms(&check(PAIR)?)),
        }
    }
}
