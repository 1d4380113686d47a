//! Models of a real model's size with random weights, so that a benchmark needs no download.

mod checkpoint;
mod model;

pub use checkpoint::Checkpoint;
pub use model::model;
