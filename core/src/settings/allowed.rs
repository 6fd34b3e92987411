//! The sets that `NCCL_ALGO` and `NCCL_PROTO` describe.

use std::fmt;

use oxccl_algorithms::{Algorithm, Collective};
use oxccl_kernels::Protocol;
use serde::{Deserialize, Serialize};

use super::syntax::{WordList, word};

/// What one word of `NCCL_ALGO` stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Every loaded schedule.
    Msccl,
    /// One built-in algorithm.
    BuiltIn(Algorithm),
}

const NCCL_ONLY: [&str; 5] = ["CollNetDirect", "CollNetChain", "NVLS", "NVLSTree", "PAT"];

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

/// What is allowed for one collective, in a form that ranks can exchange.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct AllowedSet {
    /// The allowed items' indices in the list of all items.
    pub indices: Vec<usize>,
    /// See [`Allowed::names_nccl_only`].
    pub names_nccl_only: bool,
}

impl<T: Copy + PartialEq> Allowed<T> {
    /// Everything, for every collective.
    pub fn all() -> Self {
        Self { rules: Vec::new() }
    }

    /// These and nothing else, for every collective.
    pub fn only(items: &[T]) -> Self {
        let list = WordList::of(items.iter().copied().map(Some));
        Self {
            rules: vec![(None, list)],
        }
    }

    /// Whether `item` may serve `collective`.
    pub fn allows(&self, collective: Collective, item: T) -> bool {
        self.list(collective).is_none_or(|list| list.contains(item))
    }

    /// Whether the list for `collective` asks for something that only NCCL has.
    pub(crate) fn names_nccl_only(&self, collective: Collective) -> bool {
        (self.list(collective)).is_some_and(|list| !list.inverted && list.listed.contains(&None))
    }

    /// A set for each of [`Collective::ALL`], so that two spellings of one setting are equal.
    pub(crate) fn by_collective(&self, all: &[T]) -> Vec<AllowedSet> {
        let set = |collective| AllowedSet {
            indices: (0..all.len())
                .filter(|&index| self.allows(collective, all[index]))
                .collect(),
            names_nccl_only: self.names_nccl_only(collective),
        };
        Collective::ALL.map(set).into()
    }

    /// The inverse of [`Self::by_collective`].
    pub(crate) fn from_sets(sets: &[AllowedSet], all: &[T]) -> Self {
        let rule = |(collective, set): (Collective, &AllowedSet)| {
            let items = set.indices.iter().map(|&index| all.get(index).copied());
            let list = WordList::of(items.chain(set.names_nccl_only.then_some(None)));
            (Some(collective), list)
        };
        let rules = Collective::ALL.into_iter().zip(sets).map(rule).collect();
        Self { rules }
    }

    fn list(&self, collective: Collective) -> Option<&WordList<T>> {
        let applies = |(scope, _): &&(Option<_>, _)| scope.is_none_or(|it| it == collective);
        self.rules.iter().rfind(applies).map(|(_, list)| list)
    }

    fn parse(text: &str, vocabulary: &[(String, Option<T>)]) -> Result<Self, String> {
        let functions = Collective::ALL.map(|it| (format!("{it:?}"), it));
        let mut rules = Vec::new();
        for entry in text.split(';').filter(|entry| !entry.trim().is_empty()) {
            // NCCL skips colons that separate nothing.
            let (scope, list) = match entry.trim_matches(':').split_once(':') {
                Some((function, list)) => {
                    (Some(word(function, &functions)?), list.trim_matches(':'))
                }
                None if rules.is_empty() => (None, entry.trim_matches(':')),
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

/// Where reductions must keep one order, whatever the call's size and the element's position.
///
/// Inference servers ask NCCL for that by allowing all-reduce only `Tree`, and by pinning the number
/// of channels. Within one node, all of NCCL's trees are one chain in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum FixedOrder {
    Never,
    OnOneNode,
    Always,
}

impl FixedOrder {
    pub(super) fn of(algorithms: &Allowed<Family>, least: Option<u32>, most: Option<u32>) -> Self {
        match algorithms.has_only_trees() {
            false => Self::Never,
            true if most == Some(least.unwrap_or(1)) => Self::Always,
            true => Self::OnOneNode,
        }
    }
}

impl Allowed<Family> {
    /// Whether `Tree` is the only built-in that may serve all-reduce.
    pub(crate) fn has_only_trees(&self) -> bool {
        let allows = |algorithm| self.allows(Collective::AllReduce, Family::BuiltIn(algorithm));
        (Algorithm::ALL.into_iter()).all(|it| allows(it) == (it == Algorithm::Tree))
    }
}

pub(super) fn algorithms(text: &str) -> Result<Allowed<Family>, String> {
    let mut vocabulary = vec![("MSCCL".into(), Some(Family::Msccl))];
    vocabulary.extend(Algorithm::ALL.map(|it| (format!("{it:?}"), Some(Family::BuiltIn(it)))));
    vocabulary.extend(NCCL_ONLY.map(|name| (name.into(), None)));
    Allowed::parse(text, &vocabulary)
}

pub(super) fn protocols(text: &str) -> Result<Allowed<Protocol>, String> {
    let vocabulary = Protocol::ALL.map(|protocol| (protocol.to_string(), Some(protocol)));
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
    fn stray_marks_that_nccl_skips_are_skipped() {
        assert_eq!(families("^", AllReduce), families(";", AllReduce));
        assert_eq!(families(":ring:;allreduce::tree,", AllReduce), "tree");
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
            ("allreduce:,", "no word"),
            ("ring,^tree", "`^tree` is not one of MSCCL"),
        ] {
            let reason = algorithms(text).unwrap_err();
            assert!(reason.contains(cause), "{text}: {reason}");
        }
    }
}
