//! The Hugging Face Hub.

mod address;

pub(crate) use address::{Address, split_part};

pub(crate) fn download(
    _: &Address,
    _: &tritpack_ternary::Progress,
) -> tritpack_ternary::Result<std::path::PathBuf> {
    let message = "this build of tritpack has no network code";
    let hint = "download the model with `hf download`, or build with the `hub` feature";
    Err(tritpack_ternary::Error::refused("hub_disabled", message, hint))
}
