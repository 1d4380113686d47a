//! Checkpoints that have been through editors, trainers and caches convert as clean ones do.

use std::fs;

use serde_json::json;

use super::{Checkpoint, FOLDER, Gguf};

const MODEL: &str = "bitnet-master";
const TEXT_FILES: [&str; 4] =
    ["config.json", "model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json"];

/// Asserts that changing the text of every JSON file changes nothing.
#[track_caller]
fn assert_harmless(change: impl Fn(String) -> Vec<u8>) {
    let checkpoint = TEXT_FILES.into_iter().fold(Checkpoint::of(MODEL), |checkpoint, name| {
        checkpoint.rewrite(name, |bytes| change(String::from_utf8(bytes).unwrap()))
    });
    assert_eq!(checkpoint.gguf(&[]), Gguf::of(MODEL));
}

#[test]
fn byte_order_marks_and_crlf_change_nothing() {
    assert_harmless(|text| format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")).into());
    assert_harmless(|text| {
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
    });
    let template =
        Checkpoint::of(MODEL).rewrite("chat_template.jinja", |t| ["\u{feff}".into(), t].concat());
    assert_eq!(template.gguf(&[]), Gguf::of(MODEL));
}

#[test]
fn the_last_of_two_equal_keys_wins() {
    assert_harmless(|text| {
        let file: serde_json::Value = serde_json::from_str(&text).unwrap();
        let keys = file.as_object().unwrap().keys().map(|key| format!("\"{key}\": 7,"));
        text.replacen('{', &format!("{{{}", keys.collect::<String>()), 1).into()
    });
}

#[test]
fn a_null_is_a_missing_key() {
    let nulls = r#"{"head_dim": null, "rope_scaling": null, "rope_theta": null, "sliding_window": null,
        "chat_template": null, "pad_token": null, "added_tokens_decoder": null, "add_bos_token": null,"#;
    assert_harmless(|text| text.replacen('{', nulls, 1).into());
}

#[test]
fn a_whole_number_may_be_written_as_a_float() {
    assert_harmless(|text| {
        text.replace("\"vocab_size\": 512", "\"vocab_size\": 5.12e2")
            .replace("\"id\":500", "\"id\":5e2")
            .into()
    });
    let long =
        |context| Checkpoint::of("catq").configure(json!({ "max_position_embeddings": context }));
    assert_eq!(long(json!(1e6)).gguf(&[]), long(json!(1_000_000)).gguf(&[]));
}

#[test]
fn what_a_trainer_leaves_in_the_folder_is_not_read() {
    let litter = [
        "optimizer.pt",
        "optimizer.safetensors",
        "training_args.bin",
        "pytorch_model.bin",
        "model-00001-of-00003.safetensors",
        "checkpoint-500/config.json",
        "checkpoint-500/model.safetensors",
    ];
    let checkpoint = litter.into_iter().fold(Checkpoint::of(MODEL), |c, name| c.write(name, "old"));
    assert_eq!(checkpoint.gguf(&[]), Gguf::of(MODEL));
}

#[test]
fn any_file_of_a_checkpoint_names_it_but_other_weights_name_themselves() {
    let checkpoint = Checkpoint::of(MODEL).write("other.safetensors", "damaged");
    checkpoint.convert(&[]).exits(0);
    // An existing output counts as success only if it is identical.
    let convert = |source| checkpoint.0.command(["convert", source, "-o", "../out.gguf"]);
    let run = |source| convert(source).current_dir(checkpoint.file("")).output().unwrap();
    for source in [".", "config.json", "model-00002-of-00002.safetensors", "../model/"] {
        crate::support::Run::from(run(source)).exits(0);
    }
    crate::support::Run::from(run("other.safetensors")).refuses("other.safetensors");
}

#[test]
fn a_read_only_folder_on_a_path_with_spaces_and_accents_is_left_as_it_was() {
    let checkpoint = Checkpoint::of("paretoq");
    let place = format!("mes modèles/été 1/{FOLDER}");
    let folder = checkpoint.0.copy("paretoq", &place);
    let (writable, modified) = folder.metadata().map(|m| (m.permissions(), m.modified())).unwrap();
    let mut read_only = writable.clone();
    read_only.set_readonly(true);
    fs::set_permissions(&folder, read_only).unwrap();
    let run = checkpoint.0.run(["convert", &place, "-o", "déjà vu.gguf"]);
    fs::set_permissions(&folder, writable).unwrap();
    run.exits(0);
    // Root may write anywhere, so the folder's time is what shows that nothing was put there.
    assert_eq!(folder.metadata().unwrap().modified().unwrap(), modified.unwrap());
    assert_eq!(Gguf(fs::read(checkpoint.0.path("déjà vu.gguf")).unwrap()), checkpoint.gguf(&[]));
}

#[cfg(unix)]
#[test]
fn links_to_files_in_another_folder_read_as_the_files() {
    let checkpoint = Checkpoint::of(MODEL);
    fs::create_dir(checkpoint.0.path("blobs")).unwrap();
    let files: Vec<_> =
        checkpoint.file("").read_dir().unwrap().map(|e| e.unwrap().path()).collect();
    for (number, file) in files.iter().enumerate() {
        fs::rename(file, checkpoint.0.path(&format!("blobs/{number}"))).unwrap();
        std::os::unix::fs::symlink(format!("../blobs/{number}"), file).unwrap();
    }
    assert_eq!(checkpoint.gguf(&[]), Gguf::of(MODEL));
    checkpoint.0.run(["convert", "model/config.json", "-o", "out.gguf"]).exits(0);
}
