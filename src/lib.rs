//! Converts ternary (1.58-bit) LLM checkpoints to GGUF, audits them, and verifies them by decoding.
//!
//! This crate is tritpack's supported Rust interface. Each task takes a [`Source`], its options
//! and a [`Context`], and returns the report that the command line prints with `--json`.
#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod cli;

mod context;

pub use context::Context;
pub use tritpack_ternary::absmean::Absmean;
pub use tritpack_ternary::{Activations, Error, ErrorKind, Progress, Result, Warning};
