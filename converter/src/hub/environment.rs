//! The `HF_*` variables, read as `constants.py` and `utils/_auth.py` of huggingface_hub read them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use configparser::ini::Ini;
use tritpack_ternary::{Error, Result};

const ENDPOINT: &str = "https://huggingface.co";
/// Half as long again as huggingface_hub waits, because we give up after fewer attempts.
const TIMEOUT: Duration = Duration::from_secs(15);

/// The first of `names` that is set and not empty.
fn first(names: &[&str]) -> Option<String> {
    names.iter().filter_map(|name| env::var(name).ok()).find(|value| !value.is_empty())
}

fn is_on(names: &[&str]) -> bool {
    let value = first(names).unwrap_or_default();
    ["1", "on", "yes", "true"].iter().any(|yes| value.eq_ignore_ascii_case(yes))
}

/// Expands `~`, which needs no `HOME`, and then each `$NAME` that is set.
fn expand(path: PathBuf) -> PathBuf {
    let Some(text) = path.to_str() else { return path };
    let text = shellexpand::tilde(text);
    shellexpand::env_with_context_no_errors(&text, |name| env::var(name).ok()).into_owned().into()
}

fn path(name: &str) -> Option<PathBuf> {
    env::var_os(name).map(PathBuf::from)
}

fn home() -> PathBuf {
    let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| "~/.cache".into());
    expand(path("HF_HOME").unwrap_or_else(|| caches().join("huggingface")))
}

/// The folder that holds the cache of each repository.
pub(super) fn cache() -> PathBuf {
    let named = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    expand(named.unwrap_or_else(|| home().join("hub")))
}

pub(super) fn endpoint() -> String {
    env::var("HF_ENDPOINT").as_deref().unwrap_or(ENDPOINT).trim_end_matches('/').to_owned()
}

pub(super) fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub(super) fn allows_links() -> bool {
    !is_on(&["HF_HUB_DISABLE_SYMLINKS"])
}

#[cfg(feature = "xet")]
pub(super) fn allows_xet() -> bool {
    !is_on(&["HF_HUB_DISABLE_XET"])
}

/// The user's token: that of the chosen profile, or else from a variable, or else from the file that
/// `hf auth login` writes.
pub(super) fn token() -> Result<Option<String>> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return Ok(None);
    }
    let clean = |token: String| {
        Some(token.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty())
    };
    let file = expand(path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token")));
    // A profile that is not stored has no token, since any other would be another account's.
    if let Some(profile) = first(&["HF_PROFILE"]) {
        let mut stored = Ini::new_cs();
        let token = stored.load(file.with_file_name("stored_tokens")).ok();
        let token = token.and_then(|_| stored.get(&format!("oauth-{profile}"), "hf_token"));
        return Ok(token.and_then(clean));
    }
    if let Some(token) = first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean) {
        return Ok(Some(token));
    }
    match fs::read_to_string(&file) {
        Ok(token) => Ok(clean(token)),
        // The token in a shared HF_HOME is often someone else's, and public models need none.
        Err(cause) if cause.kind() != io::ErrorKind::InvalidData => Ok(None),
        Err(cause) => {
            let message = format!("the token in `{}` is not text: {cause}", file.display());
            Err(Error::usage(message, "run `hf auth login`, or set HF_TOKEN"))
        }
    }
}

/// Zero stands for the default, as an unset variable does.
fn seconds(name: &str) -> Option<Duration> {
    let seconds = env::var(name).ok()?.trim().parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok().filter(|duration| !duration.is_zero())
}

/// The silence that ends an attempt to download.
pub(super) fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(TIMEOUT)
}

/// The silence that ends an attempt to learn about a revision or a file.
pub(super) fn metadata_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or_else(download_timeout)
}
