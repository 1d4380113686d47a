//! The rules by which trainers round master weights to trits.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use crate::{Activations, Error, Result, Role};

/// The weights that absmean averages over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Absmean {
    /// The whole tensor, or each expert: BitNet's rule.
    Tensor,
    /// The same with every step rounded to BF16: Falcon-E's rule.
    TensorBf16,
    /// Each row: BitCPM's rule.
    Row,
    /// So many neighbours in a row.
    Group(NonZeroU32),
}

/// The weights whose largest magnitude absmax takes as their scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Absmax {
    /// The whole tensor, or each expert.
    Tensor,
    /// Each row.
    Row,
    /// So many neighbours in a row. ternary-qat takes 128 by default.
    Group(NonZeroU32),
}

/// Either kind of rule. It is written as the option that asks for it, such as `absmean=row`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// The scale is the mean magnitude.
    Absmean(Absmean),
    /// The scale is the largest magnitude.
    Absmax(Absmax),
}

impl Rule {
    /// The rules that trainers are known to use. Of two that give one model, the coarser is first.
    pub fn known() -> Vec<Self> {
        let groups = || [256, 128, 64, 32].into_iter().filter_map(NonZeroU32::new);
        let means = [Absmean::Tensor, Absmean::TensorBf16, Absmean::Row];
        let means = means.into_iter().chain(groups().map(Absmean::Group));
        let maxima = [Absmax::Tensor, Absmax::Row].into_iter().chain(groups().map(Absmax::Group));
        means.map(Self::Absmean).chain(maxima.map(Self::Absmax)).collect()
    }

    /// The rule that an option, such as `absmean`, and its argument stand for.
    pub(crate) fn parse(option: &str, argument: &str) -> Option<Self> {
        match option {
            "absmean" => argument.parse().ok().map(Self::Absmean),
            "absmax" => argument.parse().ok().map(Self::Absmax),
            _ => None,
        }
    }

    /// Its name in `tritpack.rule`, such as `absmean-row`.
    pub fn name(self) -> String {
        self.to_string().replacen('=', "-", 1)
    }

    /// Whether its trainers round the matrix that plays `role` though others leave it as floats.
    /// ternary-qat rounds every linear layer, the head too, and the embedding.
    pub fn also_rounds(self, role: Role) -> bool {
        matches!(self, Self::Absmax(_)) && role != Role::Other
    }

    /// The activations that go with the rule, if only one trainer has it. onebitllms, which trains
    /// Falcon-E, rounds them with one scale for each token.
    pub fn activations(self) -> Option<Activations> {
        (self == Self::Absmean(Absmean::TensorBf16)).then_some(Activations::Token)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absmean(rule) => write!(f, "absmean={rule}"),
            Self::Absmax(rule) => write!(f, "absmax={rule}"),
        }
    }
}

impl fmt::Display for Absmean {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor => f.write_str("tensor"),
            Self::TensorBf16 => f.write_str("tensor-bf16"),
            Self::Row => f.write_str("row"),
            Self::Group(width) => width.fmt(f),
        }
    }
}

impl fmt::Display for Absmax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor => f.write_str("tensor"),
            Self::Row => f.write_str("row"),
            Self::Group(width) => width.fmt(f),
        }
    }
}

impl FromStr for Absmean {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "tensor" => Ok(Self::Tensor),
            "tensor-bf16" => Ok(Self::TensorBf16),
            "row" => Ok(Self::Row),
            width => width.parse().map(Self::Group).map_err(|_| {
                let hint = "use tensor, tensor-bf16, row, or a group size such as 128";
                Error::usage(format!("`{text}` is no absmean rule"), hint)
            }),
        }
    }
}

impl FromStr for Absmax {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "tensor" => Ok(Self::Tensor),
            "row" => Ok(Self::Row),
            width => width.parse().map(Self::Group).map_err(|_| {
                let hint = "use tensor, row, or a group size such as 128";
                Error::usage(format!("`{text}` is no absmax rule"), hint)
            }),
        }
    }
}
