//! The `HF_*` variables. What each case expects is what huggingface_hub does with it.

use std::fs;

use super::{SOURCE, User};
use crate::support::Run;

#[cfg(unix)]
#[test]
fn the_cache_is_where_huggingface_hub_puts_it() {
    for (variables, cache) in [
        (&[][..], "user/.cache/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "~/x")], "user/x/huggingface/hub"),
        (&[("HF_HOME", "~/a"), ("XDG_CACHE_HOME", "x")], "user/a/hub"),
        (&[("HF_HOME", "${DISK}/$UNSET_NAME"), ("DISK", "d")], "d/$UNSET_NAME/hub"),
        (&[("HUGGINGFACE_HUB_CACHE", "~/old"), ("HF_HOME", "a")], "user/old"),
        (&[("HF_HUB_CACHE", "~/new"), ("HUGGINGFACE_HUB_CACHE", "old")], "user/new"),
    ] {
        let user = User::with_model("catq");
        let mut command = user.command(&["inspect", SOURCE]);
        command.env_remove("HF_HOME").env("HOME", user.sandbox.path("user"));
        Run::from(command.envs(variables.iter().copied()).output().unwrap()).exits(0);
        assert!(user.sandbox.path(cache).join("models--owner--model").is_dir(), "{cache}");
    }
}

#[test]
fn no_home_is_needed() {
    let user = User::with_model("catq");
    Run::from(user.command(&["inspect", SOURCE]).env_remove("HOME").output().unwrap()).exits(0);
}

#[test]
fn the_token_is_found_and_cleaned() {
    for (variables, file, code) in [
        (&[("HF_TOKEN", " right\r\n")][..], "wrong", 0),
        (&[("HF_TOKEN", ""), ("HUGGING_FACE_HUB_TOKEN", "right")], "wrong", 0),
        (&[("HF_TOKEN", "\n")], "right\n", 0),
        (&[("HF_TOKEN_PATH", "elsewhere")], "right", 2),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")], "right", 0),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "Yes"), ("HF_TOKEN", "right")], "right", 2),
    ] {
        let user = User::with_model("catq");
        user.hub.state().token = Some("right");
        fs::create_dir(user.sandbox.path("home")).unwrap();
        fs::write(user.sandbox.path("home/token"), file).unwrap();
        user.convert(SOURCE, variables).exits(code);
    }
}

#[test]
fn a_profile_gives_its_own_token_or_none() {
    let stored =
        "[oauth-Work]\nhf_token = right\nexpires_at = 1\n\n[oauth-home]\nhf_token = wrong\n";
    for (profile, other_token, code) in
        [("Work", "wrong", 0), ("home", "right", 2), ("gone", "right", 2)]
    {
        let user = User::with_model("catq");
        user.hub.state().token = Some("right");
        fs::create_dir(user.sandbox.path("home")).unwrap();
        fs::write(user.sandbox.path("home/stored_tokens"), stored).unwrap();
        user.convert(SOURCE, &[("HF_PROFILE", profile), ("HF_TOKEN", other_token)]).exits(code);
    }
}

#[test]
fn zero_turns_a_switch_off_and_leaves_a_timeout_at_its_default() {
    let user = User::with_model("catq");
    user.convert(SOURCE, &[("TRANSFORMERS_OFFLINE", "true")]).refuses("not in the cache");
    user.inject("GET listing", super::Fault::Slow, 100);
    let endpoint = format!("{}/", user.hub.endpoint);
    let variables = [
        ("HF_HUB_OFFLINE", "0"),
        ("TRANSFORMERS_OFFLINE", "1"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "0"),
        ("HF_HUB_ETAG_TIMEOUT", "0"),
        ("HF_HUB_DISABLE_SYMLINKS", "1"),
        ("HF_ENDPOINT", &endpoint),
    ];
    user.convert(SOURCE, &variables).exits(0);
    assert!(!user.cached("snapshots").join(super::COMMIT).join("config.json").is_symlink());
}
