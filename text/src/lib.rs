//! Turns text and chats into tokens and back, from a model's vocabulary alone.
//!
//! This crate is internal. The supported interface is the `tritpack` crate.
#![forbid(unsafe_code)]

mod chat;
mod fields;
mod matcher;
mod tokenizer;

pub use chat::{
    Chat, Parts, Prepared, Reader, ToolCall, render_prompt, take_completion_grammar,
    validate_templates,
};
pub use fields::{Fields, JsonAllowance, Outcome, Refusal};
pub use matcher::{Grammars, Matcher};
pub use tokenizer::{Characters, Tokenizer, probe_tokenizer};
