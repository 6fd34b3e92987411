//! The sets that `NCCL_ALGO` and `NCCL_PROTO` describe.

use std::fmt;

use oxccl_algorithms::{Algorithm, Collective};
use oxccl_kernels::Protocol;

use super::variables::{WordList, word};

/// What one word of `NCCL_ALGO` stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Every loaded schedule.
    Msccl,
    /// One built-in algorithm.
    BuiltIn(Algorithm),
}

const ALGORITHM_WORDS: [(&str, Option<Family>); 11] = [
    ("MSCCL", Some(Family::Msccl)),
    ("Ring", Some(Family::BuiltIn(Algorithm::Ring))),
    ("Tree", Some(Family::BuiltIn(Algorithm::Tree))),
    ("AllPairs", Some(Family::BuiltIn(Algorithm::AllPairs))),
    ("OneShot", Some(Family::BuiltIn(Algorithm::OneShot))),
    (
        "Hierarchical",
        Some(Family::BuiltIn(Algorithm::Hierarchical)),
    ),
    ("CollNetDirect", None),
    ("CollNetChain", None),
    ("NVLS", None),
    ("NVLSTree", None),
    ("PAT", None),
];

const FUNCTION_WORDS: [(&str, Collective); 9] = [
    ("AllReduce", Collective::AllReduce),
    ("AllGather", Collective::AllGather),
    ("ReduceScatter", Collective::ReduceScatter),
    ("AlltoAll", Collective::AllToAll),
    ("Broadcast", Collective::Broadcast),
    ("Reduce", Collective::Reduce),
    ("Gather", Collective::Gather),
    ("Scatter", Collective::Scatter),
    ("Custom", Collective::Custom),
];

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Msccl => f.pad("MSCCL"),
            Self::BuiltIn(algorithm) => algorithm.fmt(f),
        }
    }
}

/// For each collective, the algorithms or protocols that may serve it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allowed<T> {
    /// Each list is for one collective, or for all. The last that applies decides.
    rules: Vec<(Option<Collective>, WordList<T>)>,
}

impl<T: Copy + PartialEq> Allowed<T> {
    /// Everything, for every collective.
    pub fn all() -> Self {
        Self { rules: Vec::new() }
    }

    /// These and nothing else, for every collective.
    pub fn only(items: &[T]) -> Self {
        let list = WordList {
            inverted: false,
            listed: items.to_vec(),
        };
        Self {
            rules: vec![(None, list)],
        }
    }

    /// Whether `item` may serve `collective`.
    pub fn allows(&self, collective: Collective, item: T) -> bool {
        self.rules
            .iter()
            .rfind(|(scope, _)| scope.is_none_or(|scope| scope == collective))
            .is_none_or(|(_, list)| list.contains(item))
    }

    fn parse(text: &str, vocabulary: &[(&str, Option<T>)]) -> Result<Self, String> {
        let mut rules = Vec::new();
        for entry in text.split(';').filter(|entry| !entry.trim().is_empty()) {
            let (scope, list) = match entry.split_once(':') {
                Some((function, list)) => (Some(word(function, &FUNCTION_WORDS)?), list),
                None if rules.is_empty() => (None, entry),
                None => {
                    return Err(format!(
                        "`{entry}` needs a function in front, as in `allreduce:{entry}`; \
                         only the first entry may lack one"
                    ));
                }
            };
            rules.push((scope, WordList::parse(list, vocabulary)?));
        }
        Ok(Self { rules })
    }
}

pub(super) fn algorithms(text: &str) -> Result<Allowed<Family>, String> {
    Allowed::parse(text, &ALGORITHM_WORDS)
}

pub(super) fn protocols(text: &str) -> Result<Allowed<Protocol>, String> {
    let vocabulary = Protocol::ALL.map(|protocol| (protocol.name(), Some(protocol)));
    Allowed::parse(text, &vocabulary)
}

#[cfg(test)]
mod tests {
    use Collective::{AllGather, AllReduce};

    use super::*;

    /// The families that `text` allows for `collective`.
    fn families(text: &str, collective: Collective) -> String {
        let allowed = algorithms(text).unwrap();
        let built_ins = Algorithm::ALL.into_iter().map(Family::BuiltIn);
        let all = std::iter::once(Family::Msccl).chain(built_ins);
        let kept = all.filter(|&family| allowed.allows(collective, family));
        let words: Vec<_> = kept.map(|family| family.to_string()).collect();
        words.join(" ")
    }

    #[test]
    fn a_list_allows_its_words_in_any_case() {
        assert_eq!(families("MSCCL,RING, tree", AllReduce), "MSCCL ring tree");
        for algorithm in Algorithm::ALL {
            assert_eq!(families(algorithm.name(), AllGather), algorithm.name());
        }
    }

    #[test]
    fn a_caret_inverts_a_list() {
        assert_eq!(
            families("^Ring,MSCCL", AllReduce),
            "tree allpairs oneshot hierarchical"
        );
    }

    #[test]
    fn later_entries_override_for_their_function() {
        let text = "ring;allreduce:tree;AllReduce:^ring,msccl;";
        assert_eq!(families(text, AllGather), "ring");
        assert_eq!(
            families(text, AllReduce),
            "tree allpairs oneshot hierarchical"
        );
        let everything = "MSCCL ring tree allpairs oneshot hierarchical";
        assert_eq!(families("allreduce:tree", AllGather), everything);
    }

    #[test]
    fn algorithms_that_only_nccl_has_allow_nothing() {
        assert_eq!(families("NVLS,PAT", AllReduce), "");
        assert_eq!(families("NVLSTree,CollNetChain,Ring", AllReduce), "ring");
    }

    #[test]
    fn protocols_have_the_same_grammar() {
        let allowed = protocols("^LL128;allgather:ll,direct").unwrap();
        let flags = |collective| Protocol::ALL.map(|each| allowed.allows(collective, each));
        assert_eq!(flags(AllReduce), [true, false, true, true]);
        assert_eq!(flags(AllGather), [true, false, false, true]);
    }

    #[test]
    fn mistakes_are_explained() {
        for (text, cause) in [
            ("ring;tree", "`tree` needs a function"),
            ("allreduc:ring", "`allreduc` is not one of AllReduce"),
            ("allreduce:", "no word"),
            ("ring,^tree", "`^tree` is not one of MSCCL"),
        ] {
            let reason = algorithms(text).unwrap_err();
            assert!(reason.contains(cause), "{text}: {reason}");
        }
    }
}
