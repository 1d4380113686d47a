//! The compute layouts. Each device arranges their bits in its own way.

/// How ternary weights are kept in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ComputeLayout {
    /// Two bits a weight: the least work to unpack.
    TwoBit,
    /// A presence bit a weight and a sign bit for each that is not zero: the fewest bytes to read.
    Bitcos,
}

impl ComputeLayout {
    /// `two-bit` or `bitcos`.
    pub fn name(self) -> &'static str {
        match self {
            Self::TwoBit => "two-bit",
            Self::Bitcos => "bitcos",
        }
    }
}
