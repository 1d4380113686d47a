//! The model in the middle of tritpack: every source yields a [`Model`] and every tool takes one.
//!
//! This crate is internal. The supported interface is the `tritpack` crate.

pub mod bits;
pub mod classes;
pub mod general;
pub mod graph_keys;
pub mod json;
pub mod limits;
pub mod quantize;
pub mod recover;
pub mod simd;
pub mod text;
pub mod views;

mod architecture;
mod band;
mod code;
mod descriptor;
mod encoding;
mod entropy;
mod error;
mod float;
mod metadata;
mod model;
mod original;
mod progress;
mod provenance;
mod quants;
mod role;
mod rule;
mod sampling;
mod seams;
mod stamp;
mod storage;
mod survey;
mod tensor;
mod texts;
mod torch_mean;
mod value;
mod vocabulary;

pub use architecture::{
    Architecture, Attention, Axis, Class, DeltaNet, DraftTensor, Experts, Family, FeedForward,
    Hadamard, HeadOrder, Hyperparameters, InputNorms, Layer, LayerKind, LayerParameters, Mixer,
    MlxClass, Multipliers, Network, Nonlinearity, Pairing, Rope, RopeScaling, Routing, Slot,
    TensorId, Transform, Windows, minicpm_multipliers,
};
pub use band::{Band, Blemishes, Run, non_zero_span};
pub use code::Code;
pub use descriptor::Descriptor;
pub use encoding::Encoding;
pub use entropy::Histogram;
pub use error::{Error, ErrorKind, Result, Warning};
pub use float::Float;
pub use metadata::{FromValue, Metadata};
pub use model::Model;
pub use original::{Original, Pipeline};
pub use progress::Progress;
pub use provenance::{Activations, Change, Provenance, Span};
pub use role::Role;
pub use rule::{Absmax, Absmean, Rule};
pub use sampling::{Reads, Sampling};
pub use seams::Seams;
pub use stamp::Stamp;
pub use storage::{Extent, InputFile, ReadAt};
pub use survey::{Counts, Grid, Scales, Survey, Tally};
pub use tensor::{Cost, Data, Dense, DenseRows, Shape, Tensor, Ternary, TritRows, bands};
pub use texts::{TextIndex, Texts, TextsBuilder};
pub use value::{Value, ValueType};
pub use vocabulary::{SPLITS, Segmenter, Split, Step, TokenKind, Vocabulary};
