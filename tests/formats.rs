//! Reading and repacking GGUF files, ours and other people's.

mod damage;
mod dense;
pub mod raw;
pub mod recovered;

use std::fs;

use self::raw::{Raw, array, number, text};
use crate::support::{Sandbox, expected, mean_kl, read_logits, testdata};

const UP: &str = "blk.0.ffn_up.weight";

fn pack(sandbox: &Sandbox, file: &str, format: &str) -> Raw {
    sandbox.run(["pack", file, "--format", format, "-o", "packed.gguf", "--force"]).exits(0);
    Raw::read(sandbox.path("packed.gguf"))
}

#[test]
fn files_of_the_owners_quantizers_decode_as_transformers_does() {
    let sandbox = Sandbox::new();
    // Both of falcon3's files have a quantized embedding and head, which costs more than packing.
    for (model, kind, max_kl) in [
        ("falcon3", "TQ1_0", 0.02),
        ("falcon3", "TQ2_0", 0.005),
        ("paretoq", "IQ1_BN", 0.005),
        ("paretoq", "IQ2_BN", 0.005),
        ("paretoq", "IQ2_BN_R4", 0.005),
    ] {
        let file = testdata(&format!("upstream/{model}-{kind}.gguf"));
        let truth = read_logits(testdata(&format!("expected/{model}.npy")));
        let kl = mean_kl(&truth, &sandbox.logits(&file, &[]));
        assert!(kl < max_kl, "{kind}: {kl}");
        let report = sandbox.json(["pack", &file, "--verify", "--force"]);
        assert_eq!(report["source"]["zero_count"], expected(model)["zero_count"], "{kind}");
    }
}

#[test]
fn an_owners_file_comes_back_from_bitcos_with_its_own_bytes_and_keys() {
    let sandbox = Sandbox::new();
    for (model, kind) in
        [("falcon3", "TQ1_0"), ("falcon3", "TQ2_0"), ("paretoq", "IQ1_BN"), ("paretoq", "IQ2_BN")]
    {
        let file = testdata(&format!("upstream/{model}-{kind}.gguf"));
        sandbox.run(["pack", &file, "-o", "between.gguf.zst", "--force"]).exits(0);
        let original = Raw::read(&file);
        let repacked = pack(&sandbox, "between.gguf.zst", kind);
        assert!(original.weights() == repacked.weights(), "{kind}");
        assert!(original.keys.iter().all(|key| repacked.keys.contains(key)), "{kind}");
    }
}

#[test]
fn repacking_gives_the_tensors_of_converting_directly() {
    let sandbox = Sandbox::new();
    let mut file = sandbox.convert("llama3", "bitcos");
    let formats = ["iq2_bn", "i2_s", "bitcos"];
    // The last four round this model's scales, all in the same way.
    for format in formats.into_iter().chain(["tq1_0", "q2_0", "iq1_bn", "f16", "tq2_0"]) {
        let repacked = pack(&sandbox, &file, format);
        let direct = sandbox.convert("llama3", format);
        assert!(repacked.weights() == Raw::read(sandbox.path(&direct)).weights(), "{format}");
        file = direct;
    }
}

#[test]
fn an_unknown_architecture_is_repacked_with_its_keys_in_order_and_its_tensors_untouched() {
    let sandbox = Sandbox::new();
    let mut raw = Raw::read_as_foreign(sandbox.path(&sandbox.convert("falcon3", "tq2_0")));
    raw.rename_architecture("llama", "jamba");
    let nested = array(9, 1, &array(0, 2, &[7, 8])[4..]);
    raw.keys.insert(1, ("Someone's.odd-key".into(), nested));
    raw.add(
        "blk.0.ssm_conv1d.weight",
        &[64, 2],
        2,
        (0..96).map(|n| n * u8::from(n < 72)).collect(),
    );
    raw.write(sandbox.path("jamba.gguf"));

    let repacked = pack(&sandbox, "jamba.gguf", "tq1_0");
    raw.set("general.file_type", number(36));
    assert!(repacked.keys.starts_with(&raw.keys));
    assert_eq!(repacked.weights().last(), raw.weights().last());
    sandbox.run(["pack", "jamba.gguf", "--verify"]).exits(0).says("not decoded");
    sandbox.run(["convert", "jamba.gguf"]).refuses("`jamba`").says("tritpack pack");
}

#[test]
fn a_bitnet_file_marked_as_squared_relu_gets_the_name_that_llama_cpp_refuses() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("bitnet", "tq2_0");
    let mut raw = Raw::read_as_foreign(sandbox.path(&file));
    assert_eq!(raw.get("general.architecture"), Some(text("bitnet-b1.58")));
    raw.rename_architecture("bitnet-b1.58", "bitnet");
    raw.set("bitnet.hidden_activation", text("relu2"));
    raw.write(sandbox.path("marked.gguf"));
    let repacked = pack(&sandbox, "marked.gguf", "tq1_0");
    assert_eq!(repacked.get("general.architecture"), Some(text("bitnet-b1.58")));
    assert_eq!(sandbox.logits("packed.gguf", &[]), sandbox.logits(&file, &[]));
}

#[test]
fn a_scale_tensor_is_folded_into_its_weights() {
    let sandbox = Sandbox::new();
    let file = sandbox.path(&sandbox.convert("bitnet", "iq2_bn"));
    let mut raw = Raw::read_as_foreign(&file);
    let rows = raw.tensor(UP).data.as_chunks_mut::<{ 4 + 512 / 4 }>().0;
    let scale = rows[0][..4].to_vec();
    rows.iter_mut().for_each(|row| row[..4].copy_from_slice(&1_f32.to_le_bytes()));
    raw.add("blk.0.ffn_up.scale", &[1], 0, scale);
    raw.write(sandbox.path("scaled.gguf"));
    assert!(pack(&sandbox, "scaled.gguf", "iq2_bn").weights() == Raw::read(&file).weights());
}

#[test]
fn the_two_meanings_of_type_42_are_told_apart_by_size() {
    let sandbox = Sandbox::new();
    let file = sandbox.path(&sandbox.convert("bonsai", "q2_0"));
    let mut raw = Raw::read_as_foreign(&file);
    raw.write(sandbox.path("group-64.gguf"));
    for tensor in raw.tensors.iter_mut().filter(|tensor| tensor.type_id == 42) {
        // A half without a non-zero weight has no scale, so the pair's is the larger.
        let join =
            |pair: &[u8]| [Ord::max(&pair[..2], &pair[18..20]), &pair[2..18], &pair[20..]].concat();
        tensor.data = tensor.data.chunks_exact(36).flat_map(join).collect();
    }
    raw.write(sandbox.path("group-128.gguf"));
    for foreign in ["group-64.gguf", "group-128.gguf"] {
        assert!(
            pack(&sandbox, foreign, "q2_0").weights() == Raw::read(&file).weights(),
            "{foreign}"
        );
    }

    raw.tensor(UP).data.extend([0; 64]);
    raw.write(sandbox.path("neither.gguf"));
    sandbox.run(["pack", "neither.gguf"]).refuses("match none of these");
}

#[test]
fn the_file_type_decides_nothing() {
    let sandbox = Sandbox::new();
    let file = sandbox.path(&sandbox.convert("bitnet", "i2_s"));
    let mut raw = Raw::read_as_foreign(&file);
    raw.set("general.file_type", number(1));
    // bitnet.cpp leaves copies of the scale in the bytes behind it.
    let data = &mut raw.tensor(UP).data;
    let end = data.len();
    data.copy_within(end - 32..end - 28, end - 4);
    raw.write(sandbox.path("mislabelled.gguf"));
    assert!(pack(&sandbox, "mislabelled.gguf", "i2_s").weights() == Raw::read(&file).weights());
}

#[test]
fn a_plain_zstd_stream_is_unpacked_with_a_notice_and_any_zstd_reads_our_frames() {
    let sandbox = Sandbox::new();
    let plain = fs::read(sandbox.path(&sandbox.convert("bitnet", "bitcos"))).unwrap();
    fs::write(sandbox.path("stream.gguf.zst"), zstd::encode_all(&plain[..], 3).unwrap()).unwrap();
    sandbox.run(["verify", "stream.gguf.zst"]).exits(0).says("temporary file");

    sandbox.run(["convert", &testdata("bitnet"), "--zstd"]).exits(0);
    let frames = fs::read(sandbox.path("bitnet-BITCOS.gguf.zst")).unwrap();
    assert!(frames.len() < plain.len() && zstd::decode_all(&frames[..]).unwrap() == plain);
    assert_eq!(sandbox.run(["verify", "bitnet-BITCOS.gguf.zst"]).exits(0).stderr, "");
}

#[test]
fn the_files_of_the_first_release_still_open() {
    let sandbox = Sandbox::new();
    for file in ["release/bitcos-v1.gguf", "release/bitcos-v1.gguf.zst"] {
        let report = sandbox.json(["verify", &testdata(file), "--against", &testdata("trilm")]);
        // These files have no digest of their metadata.
        let is_sound = |c: &serde_json::Value| c["status"] == "passed" || c["name"] == "metadata";
        assert!(report["checks"].as_array().unwrap().iter().all(is_sound));
    }
    let today = sandbox.convert("trilm", "bitcos");
    let pinned = testdata("release/bitcos-v1.gguf");
    assert!(Raw::read(sandbox.path(&today)).weights() == Raw::read(pinned).weights());
}

#[test]
fn the_files_of_0_2_0_still_open() {
    let sandbox = Sandbox::new();
    let files = [("absmax", "ternary-qat"), ("weights-only", "upstream/trainer/script.pt")];
    for (file, source) in files {
        let file = testdata(&format!("release/0.2.0/{file}.gguf.zst"));
        sandbox.run(["verify", &file, "--against", &testdata(source), "--strict"]).exits(0);
    }
    let file = testdata("release/0.2.0/generation.gguf.zst");
    sandbox.run(["verify", &file, "--strict"]).exits(0);
    sandbox.run(["export", &file, "-o", "out"]).exits(0);
    let generation = fs::read_to_string(sandbox.path("out/generation_config.json")).unwrap();
    assert!(generation.contains("\"num_beams\": 3"), "{generation}");
}

#[test]
fn ten_times_the_usual_tensors_and_tokens_are_repacked() {
    let sandbox = Sandbox::new();
    let mut raw = Raw::default();
    raw.set("general.architecture", text("wide"));
    let tokens = (0..1_300_000).flat_map(|id| text(&id.to_string()).split_off(4));
    raw.set("tokenizer.ggml.tokens", array(8, 1_300_000, &tokens.collect::<Vec<u8>>()));
    let block: Vec<u8> = [0x46; 64].into_iter().chain([0x00, 0x3c]).collect();
    for layer in 0..5000 {
        raw.add(&format!("blk.{layer}.ffn_up.weight"), &[256, 1], 35, block.clone());
    }
    raw.write(sandbox.path("wide.gguf"));
    sandbox.run(["pack", "wide.gguf"]).exits(0);
    let repacked = pack(&sandbox, "wide-BITCOS.gguf", "tq2_0");
    assert!(repacked.weights() == Raw::read(sandbox.path("wide.gguf")).weights());
}
