//! What a SOURCE on the command line names.

use std::path::Path;

use tritpack_ternary::{Progress, Result};

use crate::Location;
use crate::address::Address;

/// Finds `source`. Only `hf:` and an address on the Hub download: a mistyped path never does.
pub fn locate(source: &Path, progress: &Progress) -> Result<Location> {
    match source.to_str().and_then(Address::parse) {
        Some(address) if !source.exists() => download(&address?, progress),
        _ => Location::of(source),
    }
}

#[cfg(feature = "hub")]
fn download(address: &Address, progress: &Progress) -> Result<Location> {
    let mut warnings = Vec::new();
    let path = crate::hub::download(address, progress, &mut warnings)?;
    Ok(Location { warnings, ..Location::of(&path)? })
}

#[cfg(not(feature = "hub"))]
fn download(_: &Address, _: &Progress) -> Result<Location> {
    let message = "this build of tritpack has no network code";
    let hint = "download the model with `hf download`, or build with the `hub` feature";
    Err(tritpack_ternary::Error::refused(tritpack_ternary::Code::HubDisabled, message, hint))
}
