//! From `config.json` and a checkpoint's tensor names to an
//! [`Architecture`](tritpack_ternary::Architecture) and GGUF's names.

pub(crate) mod class;

mod config;
mod keys;
mod names;
mod rope;
mod windows;

pub(crate) use self::keys::unread_settings;
pub(crate) use config::Graph;
pub(crate) use names::{plain_names, rename, unfuse_experts};
