//! Element types and reduction operators.

use std::fmt;

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names are the types")]
#[non_exhaustive]
pub enum DataType {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
    F8E4M3,
    F8E5M2,
}

impl DataType {
    /// Every type, in NCCL's order.
    #[doc(hidden)]
    pub const ALL: [Self; 12] = [
        Self::I8,
        Self::U8,
        Self::I32,
        Self::U32,
        Self::I64,
        Self::U64,
        Self::F16,
        Self::F32,
        Self::F64,
        Self::Bf16,
        Self::F8E4M3,
        Self::F8E5M2,
    ];

    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// The name nccl-tests uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I32 => "int32",
            Self::U32 => "uint32",
            Self::I64 => "int64",
            Self::U64 => "uint64",
            Self::F16 => "half",
            Self::F32 => "float",
            Self::F64 => "double",
            Self::Bf16 => "bfloat16",
            Self::F8E4M3 => "f8e4m3",
            Self::F8E5M2 => "f8e5m2",
        }
    }

    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        !matches!(
            self,
            Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::I64 | Self::U64
        )
    }
}

impl DataType {
    /// Whether it is a float of 8 or 16 bits, which a task reduces as float32.
    pub(crate) fn is_narrow(self) -> bool {
        self.is_float() && self.size() < 4
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Up to 8 `bytes` as a little-endian number.
pub(crate) fn word_of(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

/// One element of any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar {
    data_type: DataType,
    bits: u64,
}

impl Scalar {
    /// The element with these little-endian bytes, if there are as many as the type has.
    pub fn from_bytes(data_type: DataType, bytes: &[u8]) -> Option<Self> {
        (bytes.len() == data_type.size()).then(|| {
            let bits = word_of(bytes);
            Self { data_type, bits }
        })
    }

    /// Its type.
    pub fn data_type(self) -> DataType {
        self.data_type
    }

    /// Its bytes, as a little-endian number.
    pub fn bits(self) -> u64 {
        self.bits
    }
}

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The largest. A number wins over a NaN.
    Max,
    /// The smallest. A number wins over a NaN.
    Min,
    /// Floats: the sum of each input times 1/ranks. Integers: the sum divided by ranks, toward zero.
    Avg,
    /// The sum of each rank's input times that rank's own scalar. Each product rounds to the type.
    PreMulSum(Scalar),
    /// The same, with the scalar at this address of the backend's memory. It has the call's type,
    /// and is read when the call runs. Only `Communicator::enqueue` accepts it.
    PreMulSumAt(u64),
}
