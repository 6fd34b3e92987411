//! What a specialised kernel's code depends on. Calls with equal keys share a kernel.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::plan::Shape;
use crate::plan::rounds::ROUND_OPERANDS;
use crate::types::Arithmetic;
use crate::{CallList, DataType, Operator, Plan, Protocol, Rows};

/// All that the code for one call depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelVariant {
    pub(super) shapes: Vec<Shape>,
    pub(super) protocol: Protocol,
    /// None if nothing is reduced.
    pub(super) operator: Option<Operator>,
    pub(super) padded: bool,
    pub(super) table_fits: bool,
    /// Whether the call is direct, and no task follows another.
    is_one_tick: bool,
}

impl KernelVariant {
    /// The code that runs `plan`.
    pub fn new(plan: &Plan, protocol: Protocol, operator: Operator) -> Self {
        Self {
            shapes: plan.shapes.clone(),
            protocol,
            operator: plan.operator(operator),
            padded: plan.summary.classes.custom,
            table_fits: plan.shared_memory().1,
            is_one_tick: protocol == Protocol::Direct && plan.summary.form(protocol).depth == 0,
        }
    }

    /// A key to sort by, so that the order of a list's calls makes no new kernel.
    pub fn order(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(self)
    }
}

/// All that a specialised kernel's code depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelKey {
    pub(super) takes: Argument,
    pub(super) network: bool,
    pub(super) norm: Option<FusedNorm>,
}

/// All that the code of a fused epilogue depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct FusedNorm {
    pub(super) data_type: DataType,
    pub(super) packs: u32,
    pub(super) has_stages: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Argument {
    Call {
        variant: KernelVariant,
        traced: bool,
    },
    List {
        variants: Vec<KernelVariant>,
        words: usize,
    },
}

impl KernelKey {
    /// The key of the kernel that runs `plan`. It must know of `network` links if the mesh has any.
    pub fn new(plan: &Plan, protocol: Protocol, operator: Operator, network: bool) -> Self {
        let (variant, traced) = (
            KernelVariant::new(plan, protocol, operator),
            plan.traced.is_some(),
        );
        let takes = Argument::Call { variant, traced };
        Self {
            takes,
            network,
            norm: None,
        }
    }

    /// The key that LL calls between nodes have if they only copy, whatever their collective and type.
    pub(super) fn of_network_copies() -> Self {
        let variant = KernelVariant {
            shapes: vec![Shape::copy()],
            protocol: Protocol::Ll,
            operator: None,
            padded: false,
            table_fits: true,
            is_one_tick: false,
        };
        let traced = false;
        Self {
            takes: Argument::Call { variant, traced },
            network: true,
            norm: None,
        }
    }

    /// The key of the kernel that also normalises `rows`, which [can be fused](Rows::fusion).
    pub fn with_norm(self, rows: Rows, has_stages: bool) -> Self {
        let norm = Some(FusedNorm {
            data_type: rows.data_type,
            packs: rows.packs(),
            has_stages: has_stages && self.has_direct_round(),
        });
        Self { norm, ..self }
    }

    pub(super) fn has_direct_round(&self) -> bool {
        self.runs_rounds() == Some(Protocol::Direct)
    }

    pub(super) fn has_norm(&self) -> bool {
        self.norm.is_some()
    }

    /// Whether the code has the short kernel too.
    pub(super) fn has_short(&self) -> bool {
        self.runs_rounds() == Some(Protocol::Ll)
    }

    /// The protocol, if the code can run its short calls in rounds. Those neither scale nor divide. Only
    /// LL's know network links, and only without a norm.
    pub(super) fn runs_rounds(&self) -> Option<Protocol> {
        let Argument::Call {
            variant,
            traced: false,
        } = &self.takes
        else {
            return None;
        };
        let arithmetic = variant.operator.map(|operator| operator.arithmetic);
        let runs_rounds = (variant.protocol == Protocol::Ll || variant.is_one_tick)
            && (!self.network || (variant.protocol == Protocol::Ll && self.norm.is_none()))
            && !variant.padded
            && !matches!(
                arithmetic,
                Some(Arithmetic::ScaledSum | Arithmetic::DividedSum)
            )
            && (variant.shapes.iter()).all(|shape| shape.sources() <= ROUND_OPERANDS);
        runs_rounds.then_some(variant.protocol)
    }

    /// The key of the kernel that runs `list`, whose calls refer to `variants` by their places.
    pub fn of_list(list: &CallList, variants: Vec<KernelVariant>, network: bool) -> Self {
        let words = list.words();
        let takes = Argument::List { variants, words };
        Self {
            takes,
            network,
            norm: None,
        }
    }
}
