//! Downloads that fail, stall, are rate-limited or bring the wrong bytes.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use super::mock::{Fault, etag};
use super::{SOURCE, User, WEIGHTS};
use crate::support::testdata;

fn weights_blob(user: &User) -> PathBuf {
    let file = "model.safetensors";
    user.cached("blobs").join(etag(file, &user.hub.state().files[file]))
}

#[test]
fn a_request_that_fails_once_is_tried_again() {
    for (request, fault) in [
        ("GET listing", Fault::Status(503)),
        ("GET listing", Fault::Silence),
        ("HEAD model.safetensors", Fault::Silence),
        (WEIGHTS, Fault::Break),
        (WEIGHTS, Fault::Stall),
        (WEIGHTS, Fault::Corrupt),
        ("GET tokenizer.json", Fault::Corrupt),
    ] {
        let user = User::with_model("catq");
        user.inject(request, fault, 1);
        user.convert(SOURCE, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]).exits(0);
        assert!(user.hub.state().faults[request].is_empty());
        user.sandbox.run(["verify", "out.gguf", "--against", &testdata("catq")]).exits(0);
    }
}

#[test]
fn a_download_that_keeps_failing_is_a_fault_and_spoils_nothing() {
    for fault in [Fault::HangUp, Fault::Silence, Fault::Corrupt, Fault::Status(403)] {
        let user = User::with_model("catq");
        user.inject(WEIGHTS, fault, 100);
        let run = user.convert(SOURCE, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]);
        run.exits(3).says("cannot download `model.safetensors`");
        assert!(!user.sandbox.path("out.gguf").exists());
        assert!(!weights_blob(&user).exists());
        user.convert(SOURCE, &[("HF_HUB_OFFLINE", "1")]).refuses("not in the cache");

        user.hub.state().faults.clear();
        user.finds(SOURCE, "catq");
        let blobs = user.cached("blobs").read_dir().unwrap();
        assert_eq!(blobs.count(), user.hub.state().files.len(), "litter in the cache");
    }
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_a_stalled_download() {
    let user = User::with_model("catq");
    user.inject(WEIGHTS, Fault::Stall, 1);
    let mut command = user.command(&["convert", SOURCE]);
    let mut child = command.stderr(std::process::Stdio::null()).spawn().unwrap();
    while !user.hub.state().faults[WEIGHTS].is_empty() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    Command::new("sh").args(["-c", "kill -INT $0", &child.id().to_string()]).status().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    user.finds(SOURCE, "catq");
}

#[test]
fn a_download_goes_on_where_it_broke_off_for_as_long_as_it_gains() {
    let user = User::with_model("catq");
    user.inject(WEIGHTS, Fault::Break, 4);
    user.finds(SOURCE, "catq");
    let resumed = user.hub.state().resumed.clone();
    assert!(resumed.len() == 4 && resumed.is_sorted_by(|a, b| a < b), "{resumed:?}");

    let user = User::with_model("catq");
    user.hub.state().faults.insert(WEIGHTS, [Fault::Break, Fault::IgnoreRange].into());
    user.finds(SOURCE, "catq");
    assert_eq!(user.downloads().iter().filter(|file| *file == "model.safetensors").count(), 2);
}

#[test]
fn what_a_killed_download_leaves_is_continued_but_not_trusted() {
    let user = User::with_model("catq");
    user.inject(WEIGHTS, Fault::Stall, 1);
    let mut child = user.command(&["convert", SOURCE]).spawn().unwrap();
    let piece = weights_blob(&user).with_added_extension("tritpack.incomplete");
    while piece.metadata().map_or(0, |piece| piece.len()) == 0 {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(!weights_blob(&user).exists());
    user.convert(SOURCE, &[("HF_HUB_OFFLINE", "1")]).refuses("not in the cache");

    fs::write(&piece, vec![0; 1000]).unwrap();
    user.finds(SOURCE, "catq");
    assert_eq!(user.hub.state().resumed, [1000]);
}

#[test]
fn a_wrong_blob_of_another_client_is_not_linked_to() {
    let user = User::with_model("catq");
    let size = user.hub.state().files["model.safetensors"].len();
    fs::create_dir_all(user.cached("blobs")).unwrap();
    fs::write(weights_blob(&user), vec![0; size]).unwrap();
    user.finds(SOURCE, "catq");
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_endless() {
    for (request, header) in [
        ("GET listing", "Retry-After: 2"),
        ("HEAD model.safetensors", r#"RateLimit: "resolvers";r=0;t=2"#),
        (WEIGHTS, "Retry-After: 2"),
    ] {
        let user = User::with_model("catq");
        user.inject(request, Fault::Limit(header), 1);
        let start = Instant::now();
        user.convert(SOURCE, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]).exits(0);
        assert!(start.elapsed() >= Duration::from_secs(2));
    }
    let user = User::with_model("catq");
    user.inject("GET listing", Fault::Limit("Retry-After: 86400"), 1);
    user.convert(SOURCE, &[]).exits(3).says("429").says("86400 s");
}

#[test]
fn a_file_in_xet_also_comes_over_plain_http() {
    let user = User::with_model("catq");
    user.hub.state().xet = true;
    let off = if cfg!(feature = "xet") { "1" } else { "0" };
    user.convert(SOURCE, &[("HF_HUB_DISABLE_XET", off)]).exits(0);
    assert!(user.downloads().iter().all(|file| !file.starts_with("xet")));
}

#[cfg(feature = "xet")]
#[test]
fn xet_is_used_and_checked_and_gives_way_to_http_when_it_falls_silent() {
    for fault in [
        None,
        Some(("GET xet token", Fault::Silence)),
        Some(("GET xet recipe", Fault::Silence)),
        Some(("GET xet block", Fault::Stall)),
        Some(("GET xet block", Fault::Corrupt)),
    ] {
        let user = User::with_model("catq");
        user.hub.state().xet = true;
        if let Some((request, fault)) = fault {
            user.inject(request, fault, 100);
        }
        user.convert(SOURCE, &[("HF_HUB_DOWNLOAD_TIMEOUT", "3")]).exits(0);
        user.sandbox.run(["verify", "out.gguf", "--against", &testdata("catq")]).exits(0);
        let requests = user.hub.state().requests.clone();
        assert!(requests.contains(&fault.map_or("GET xet block", |fault| fault.0).into()));
        assert_eq!(requests.contains(&WEIGHTS.into()), fault.is_some(), "{requests:?}");
    }
}
