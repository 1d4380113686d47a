//! Writing where an output already is: an earlier release's, or one in other parts.

use std::fs;

use crate::convert::{contents, names};
use crate::formats::raw::{Raw, number, text};
use crate::support::{Sandbox, testdata};

/// `testdata/release/rerun/` holds what tritpack 0.1.0 wrote for `pack ../bitcos-v1.gguf` with these.
const RELEASED: [&[&str]; 2] =
    [&["-o", "whole.gguf"], &["-o", "split.gguf.zst", "--split-size", "120K"]];

#[test]
fn a_rerun_over_the_releases_output_is_success() {
    let sandbox = Sandbox::new();
    sandbox.copy("release/rerun", ".");
    let before = names(&sandbox, ".");
    let source = testdata("release/bitcos-v1.gguf");
    sandbox.run(["pack", &source, "-o", "whole.gguf", "--format", "f16"]).refuses("--force");
    for options in RELEASED {
        sandbox.run([&["pack", &source], options].concat()).exits(0);
    }
    assert_eq!(names(&sandbox, "."), before);
}

/// Reruns a conversion of `catq` over its own output, with `change` made to the first file.
fn rerun_after(options: &[&str], change: impl FnOnce(&mut Raw)) -> Option<i32> {
    let sandbox = Sandbox::new();
    let source = testdata("catq");
    let command = [&["convert", &source, "-o", "out"], options].concat();
    sandbox.run(&command).exits(0);
    let fresh = contents(&sandbox, "out");
    let first = sandbox.path("out").join(&fresh[0].0);
    let is_compressed = options.contains(&"--zstd");
    if is_compressed {
        fs::write(&first, zstd::decode_all(&fresh[0].1[..]).unwrap()).unwrap();
    }
    let mut raw = Raw::read(&first);
    raw.set("tritpack.version", text("0.0.1"));
    change(&mut raw);
    raw.write(&first);
    if is_compressed {
        fs::write(&first, zstd::encode_all(&fs::read(&first).unwrap()[..], 1).unwrap()).unwrap();
    }
    let earlier = contents(&sandbox, "out");
    let code = sandbox.run(&command).code;
    assert!(contents(&sandbox, "out") == if code == Some(0) { fresh } else { earlier });
    code
}

fn remove(raw: &mut Raw, key: &str) {
    let place = raw.keys.iter().position(|(name, _)| name == key).expect(key);
    raw.keys.remove(place);
}

#[test]
fn an_output_whose_header_says_less_is_brought_up_to_date() {
    for options in [&[][..], &["--zstd"], &["--split-size", "60K"], &["--split-size=60K", "--zstd"]]
    {
        let code = rerun_after(options, |raw| {
            for key in ["general.name", "general.quantization_version", "tritpack.rule"] {
                remove(raw, key);
            }
        });
        assert_eq!(code, Some(0), "{options:?}");
    }
}

#[test]
fn an_output_with_other_weights_or_settings_needs_force() {
    for options in [&[][..], &["--split-size=60K", "--zstd"]] {
        for change in [
            (|raw| raw.tensors[0].data[0] ^= 1) as fn(&mut Raw),
            |raw| raw.set("qwen3.context_length", number(7)),
            |raw| raw.set("general.description", text("the user's own")),
            |raw| remove(raw, "tokenizer.chat_template"),
            |raw| remove(raw, "tritpack.version"),
        ] {
            assert_eq!(rerun_after(options, change), Some(2), "{options:?}");
        }
    }
}

/// Converts `model` to `out/m.gguf`, and gives the names of the parts and the stale files' warnings.
fn convert(sandbox: &Sandbox, model: &str, options: &[&str]) -> (Vec<String>, Vec<String>) {
    let report = sandbox.json([&["convert", model, "-o", "out/m.gguf"], options].concat());
    let parts = report["outputs"][0]["parts"].as_array().unwrap().iter();
    let parts = parts.map(|part| part.as_str().unwrap()["out/".len()..].to_owned());
    let warnings = report["warnings"].as_array().unwrap().iter();
    let stale = warnings.filter(|warning| warning["code"] == "stale_output");
    (parts.collect(), stale.map(|warning| warning["message"].to_string()).collect())
}

#[test]
fn force_removes_the_earlier_output_whatever_its_number_of_parts() {
    let sandbox = Sandbox::new();
    for (model, size) in [("llama3", "60K"), ("bitnet", "1M"), ("catq", "1G"), ("trilm", "60K")] {
        let (parts, warnings) =
            convert(&sandbox, &testdata(model), &["--split-size", size, "--force"]);
        assert_eq!(names(&sandbox, "out"), parts);
        assert_eq!(warnings, [""; 0]);
    }
}

#[test]
fn another_model_in_other_parts_or_compression_needs_force_and_then_goes() {
    let sandbox = Sandbox::new();
    let mut models = ["catq", "qwen2"].map(testdata).into_iter().cycle();
    convert(&sandbox, &models.next().unwrap(), &[]);
    for options in [&["--zstd"][..], &["--split-size=60K"], &["--split-size=60K", "--zstd"], &[]] {
        let (model, before) = (models.next().unwrap(), contents(&sandbox, "out"));
        let command = [&["convert", &model, "-o", "out/m.gguf"], options].concat();
        sandbox.run(command).refuses("is of another model").says("--force");
        assert!(contents(&sandbox, "out") == before);
        let (parts, _) = convert(&sandbox, &model, &[options, &["--force"]].concat());
        assert_eq!(names(&sandbox, "out"), parts);
    }
}

#[test]
fn the_same_model_the_input_and_other_people_s_files_stay_beside_a_new_output() {
    let sandbox = Sandbox::new();
    let source = testdata("catq");
    let (split, _) = convert(&sandbox, &source, &["--split-size", "60K"]);
    assert_eq!(convert(&sandbox, &source, &[]).1, [""; 0]);
    assert_eq!(names(&sandbox, "out").len(), split.len() + 1);

    fs::write(sandbox.path("out/m-00001-of-00077.gguf"), "notes").unwrap();
    fs::write(sandbox.path("out/m.gguf.zst"), "notes").unwrap();
    fs::copy(sandbox.path("out/m.gguf"), sandbox.path("out/m-00002-of-00088.gguf")).unwrap();
    fs::copy(sandbox.path("out/m.gguf"), sandbox.path("out/m2.gguf")).unwrap();
    let before = names(&sandbox, "out");
    let (_, warnings) = convert(&sandbox, &format!("out/{}", split[0]), &["--force"]);
    assert_eq!(names(&sandbox, "out"), before);
    assert_eq!(warnings.len(), 3, "{warnings:?}");
}

#[test]
fn a_file_that_tokenizes_otherwise_keeps_its_tokens_and_needs_force() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("onebit", "bitcos");
    let tokens =
        || sandbox.json(["run", &file, "-p", " And", "-n", "0"])["prompt_token_ids"].clone();
    let today = tokens();
    let mut raw = Raw::read(sandbox.path(&file));
    for key in ["tokenizer.prefix_before_space", "digest.keys", "digest.values", "digest.shapes"] {
        remove(&mut raw, &format!("tritpack.{key}"));
    }
    raw.set("tritpack.version", text("0.1.0"));
    raw.write(sandbox.path(&file));
    assert_eq!(tokens().as_array().unwrap().len() + 1, today.as_array().unwrap().len());
    sandbox.run(["verify", &file, "--against", &testdata("onebit")]).exits(0);
    sandbox.run(["convert", &testdata("onebit"), "-o", &file]).refuses("--force");
}
