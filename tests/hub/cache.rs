//! Caches that hold only a part of a revision, or that another client filled.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::mock::{COMMIT, Fault};
use super::{SOURCE, User};
use crate::support::{Run, tool};

const OFFLINE: [(&str, &str); 1] = [("HF_HUB_OFFLINE", "1")];
const UNCONFIRMED: &str = "the cache does not say";

impl User {
    fn write_cached(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.cached(path).parent().unwrap()).unwrap();
        fs::write(self.cached(path), content).unwrap();
    }

    /// Fills the cache as a client does that keeps no listing, with every file but `missing`.
    fn with_cache_lacking(missing: &str) -> Self {
        let user = Self::with_model("catq");
        user.write_cached("refs/main", COMMIT);
        for (file, content) in user.hub.state().files.iter().filter(|(file, _)| *file != missing) {
            user.write_cached(&format!("snapshots/{COMMIT}/{file}"), content);
        }
        user
    }
}

#[test]
fn a_cache_that_lacks_a_listed_file_is_refused_offline_and_completed_online() {
    let user = User::with_model("catq");
    let more = [
        ("generation_config.json", "{}"),
        ("README.md", "A model"),
        ("additional_chat_templates/a.jinja", "a"),
    ];
    user.hub.state().files.extend(more.map(|(file, content)| (file.into(), content.into())));
    user.convert(SOURCE, &[]).exits(0);
    user.convert(SOURCE, &OFFLINE).exits(0);
    let files: Vec<String> = user.hub.state().files.keys().cloned().collect();
    for file in files {
        let blob = user.cached("snapshots").join(COMMIT).join(&file).canonicalize().unwrap();
        fs::remove_file(blob).unwrap();
        user.convert(SOURCE, &OFFLINE).refuses(&format!("`{file}` is not in the cache"));
        user.downloads();
        user.convert(SOURCE, &[]).exits(0);
        assert_eq!(user.downloads(), [file]);
    }
}

#[test]
fn a_partial_cache_does_not_stand_in_for_a_hub_that_is_down() {
    let user = User::with_cache_lacking("tokenizer_config.json");
    user.convert(SOURCE, &OFFLINE).refuses("`tokenizer_config.json` is not in the cache");
    user.inject("GET listing", Fault::Status(503), 100);
    user.convert(SOURCE, &[]).exits(3).says("cannot reach");
}

#[test]
fn without_a_listing_each_file_that_may_be_missing_is_named() {
    let user = User::with_cache_lacking("chat_template.jinja");
    let run = user.convert(SOURCE, &OFFLINE).refuses(UNCONFIRMED);
    run.says("`chat_template.jinja`").says("`generation_config.json`").says(COMMIT);
    user.convert(user.cached("snapshots").join(COMMIT).to_str().unwrap(), &OFFLINE).exits(0);

    let files = user.hub.state().files.keys().map(|file| (file.clone(), json!({}))).collect();
    let listing = json!({ "format_version": 1, "files": serde_json::Value::Object(files) });
    user.write_cached(&format!("trees/{COMMIT}.json"), listing.to_string());
    user.convert(SOURCE, &OFFLINE).refuses("`chat_template.jinja` is not in the cache");
}

#[test]
fn a_file_that_is_known_not_to_exist_is_not_missed() {
    let user = User::with_cache_lacking("");
    for file in ["added_tokens.json", "generation_config.json", "special_tokens_map.json"] {
        user.write_cached(&format!(".no_exist/{COMMIT}/{file}"), "");
    }
    user.convert(SOURCE, &OFFLINE).exits(0);
}

#[test]
#[ignore = "needs TRITPACK_PYTHON, a Python with huggingface_hub"]
fn huggingface_hub_and_tritpack_use_each_others_downloads() {
    let user = User::with_model("catq");
    let python = |script: &str| {
        let mut python = Command::new(tool("TRITPACK_PYTHON"));
        for (name, value) in user.command(&[]).get_envs() {
            match value {
                Some(value) => python.env(name, value),
                None => python.env_remove(name),
            };
        }
        python.env("HF_HUB_DISABLE_TELEMETRY", "1");
        python.args(["-c", &format!("import huggingface_hub as hub\n{script}")]);
        Run::from(python.output().unwrap()).exits(0)
    };
    python(&format!(
        "hub.hf_hub_download('owner/model', 'model.safetensors', revision='{COMMIT}')"
    ));
    user.downloads();
    user.finds(SOURCE, "catq");
    assert!(!user.downloads().contains(&"model.safetensors".into()));
    python(
        "cache = hub.scan_cache_dir()\n\
         assert not cache.warnings and [repo.nb_files for repo in cache.repos] == [5], cache\n\
         hub.hf_hub_download('owner/model', 'tokenizer.json', local_files_only=True)",
    );
}
