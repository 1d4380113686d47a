//! What an export does to the files that its folder holds already.

use std::fs;

use serde_json::json;

use crate::convert::{contents, names};
use crate::support::{Run, Sandbox};

/// The checkpoints `a` and `b`, which have these licences, and the export of `a` in `out`.
fn exported(licences: [Option<&str>; 2]) -> Sandbox {
    let sandbox = Sandbox::new();
    for ((name, model), licence) in [("a", "qwen2"), ("b", "catq")].into_iter().zip(licences) {
        let card = sandbox.copy(model, name).join("README.md");
        licence.inspect(|id| fs::write(card, format!("---\nlicense: {id}\n---\n")).unwrap());
    }
    sandbox.run(["export", "a", "-o", "out"]).exits(0);
    sandbox
}

fn put(sandbox: &Sandbox, name: &str, content: &str) {
    let path = sandbox.path("out").join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

fn force(sandbox: &Sandbox, model: &str) -> Run {
    sandbox.run(["export", model, "-o", "out", "--force"])
}

#[test]
fn force_removes_the_old_model_s_settings_and_listed_shards_and_nothing_else() {
    let sandbox = exported([None, None]);
    let map = json!({ "a": "./one.safetensors", "b": "more/two.safetensors", "c": "notes.txt" });
    put(&sandbox, "model.safetensors.index.json", &json!({ "weight_map": map }).to_string());
    let old = [
        "one.safetensors",
        "more/two.safetensors",
        "chat_template.jinja",
        "special_tokens_map.json",
        "additional_chat_templates/tools.jinja",
    ];
    let mine = [
        "notes.txt",
        "LICENSE",
        "model_ema.pt",
        "model-best.safetensors",
        "model_runs.pt/log",
        "additional_chat_templates/notes.txt",
    ];
    old.iter().chain(&mine).for_each(|name| put(&sandbox, name, "text"));
    let mlx = ["export", "b", "--as", "mlx", "-o", "out", "--force"];
    sandbox.run(mlx).refuses("model-best.safetensors` would be read as part");
    force(&sandbox, "b").exits(0);
    let is_there = |name: &&str| sandbox.path("out").join(name).symlink_metadata().is_ok();
    assert!(mine.iter().all(is_there) && !old.iter().any(is_there));
    sandbox.run(["diff", "b", "out"]).exits(0);

    put(&sandbox, "adapter_config.json", "{}");
    force(&sandbox, "a").refuses("adapter_config.json");
}

#[test]
fn the_old_model_s_card_goes_with_it() {
    for licence in [Some("cc-by-nc-4.0"), None] {
        let sandbox = exported([Some("mit"), licence]);
        force(&sandbox, "b").exits(0);
        sandbox.run(["export", "b", "-o", "fresh"]).exits(0);
        assert!(contents(&sandbox, "out") == contents(&sandbox, "fresh"));
    }
}

#[test]
fn a_card_with_a_text_stays_if_it_is_true_and_is_refused_if_not() {
    let sandbox = exported([Some("mit"), Some("apache-2.0")]);
    put(&sandbox, "README.md", "---\nlicense: mit\n---\nMy words.\n");
    let before = contents(&sandbox, "out");
    force(&sandbox, "a").exits(0);
    force(&sandbox, "b").refuses("make it `apache-2.0`");
    assert!(contents(&sandbox, "out") == before);

    put(&sandbox, "README.md", "---\nlicense: apache-2.0\n---\nMy words.\n");
    force(&sandbox, "b").exits(0);
    assert!(fs::read_to_string(sandbox.path("out/README.md")).unwrap().ends_with("My words.\n"));
}

#[test]
fn the_old_model_s_licence_file_and_a_template_of_no_model_are_refused() {
    let sandbox = exported([Some("mit"), Some("apache-2.0")]);
    put(&sandbox, "LICENSE", "MIT");
    force(&sandbox, "b").refuses("is the licence of the old model");

    fs::remove_file(sandbox.path("out/README.md")).unwrap();
    force(&sandbox, "b").refuses("is the licence of the old model");

    fs::remove_dir_all(sandbox.path("out")).unwrap();
    put(&sandbox, "chat_template.jinja", "mine");
    force(&sandbox, "b").refuses("chat_template.jinja");
    assert_eq!(names(&sandbox, "out"), ["chat_template.jinja"]);
}
