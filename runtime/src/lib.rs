//! Decodes ternary models on any device and number of ranks, and verifies files by decoding them.
//!
//! This crate is internal. The supported interface is the `tritpack` crate.
#![forbid(unsafe_code)]

mod backend;
mod chat;
mod cpu;
mod cuda;
mod decoder;
mod graph;
mod ranks;
mod reference;
mod rope;
mod sampler;
mod score;
mod shard;
mod synthetic;
mod tokenizer;
mod verify;

pub use backend::Footprint;
pub use decoder::{Decoder, Device, Settings, check_length};
pub use ranks::{Ranks, Traffic, launch};
pub use sampler::Sampler;
pub use score::perplexity;
pub use synthetic::synthetic_model;
pub use tokenizer::Tokenizer;
pub use verify::{Check, Loss, OpenSource, Request, Status, Verification, verify};
