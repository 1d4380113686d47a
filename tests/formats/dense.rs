//! Embeddings and heads in other quantizers' types, and type ids that tritpack does not read.

use std::fs;

use serde_json::Value;

use super::raw::Raw;
use crate::support::{Sandbox, testdata};

const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";
const UP: &str = "blk.0.ffn_up.weight";

fn foreign(sandbox: &Sandbox, format: &str) -> Raw {
    Raw::read_as_foreign(sandbox.path(&sandbox.convert("falcon3", format)))
}

fn from_hex(text: &Value) -> Vec<u8> {
    let digits = text.as_str().unwrap().as_bytes().chunks(2);
    digits.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
}

/// Gives the tensor `name` this type, and each of its rows these bytes.
fn fill(raw: &mut Raw, name: &str, type_id: u32, row: &[u8]) {
    let tensor = raw.tensor(name);
    tensor.type_id = type_id;
    tensor.data = row.repeat(tensor.dimensions[1] as usize);
}

#[test]
fn a_model_with_any_dense_type_runs_as_one_with_the_same_floats() {
    let sandbox = Sandbox::new();
    let mut raw = foreign(&sandbox, "tq2_0");
    let columns = raw.tensor(EMBEDDING).dimensions[0] as usize;
    let mut random = fastrand::Rng::with_seed(1);
    let cases = fs::read(testdata("upstream/dense-blocks.json")).unwrap();
    for case in serde_json::from_slice::<Vec<Value>>(&cases).unwrap() {
        let type_id = case["type_id"].as_u64().unwrap() as u32;
        let row_scale = match type_id {
            144 | 146 | 152..=155 | 158 => 4,
            145 | 156 | 157 => 2,
            _ => 0,
        };
        let row_bytes = row_scale + (from_hex(&case["hex"]).len() - row_scale) * columns / 256;
        for name in [EMBEDDING, HEAD] {
            fill(&mut raw, name, type_id, &vec![0; row_bytes]);
            // These bytes make small scales wherever a type keeps them. MXFP4's are an exponent.
            let bytes = if type_id == 39 { 0x74..0x7a } else { 0x08..0x18 };
            raw.tensor(name).data.fill_with(|| random.u8(bytes.clone()));
            if row_scale == 4 {
                let rows = raw.tensor(name).data.chunks_mut(row_bytes);
                rows.for_each(|row| row[..4].copy_from_slice(&1e-4_f32.to_le_bytes()));
            }
        }
        raw.write(sandbox.path("blocks.gguf"));
        let pack = ["pack", "blocks.gguf", "--format", "tq1_0", "--force", "-o"];
        sandbox.run([&pack[..], &["floats.gguf", "--embeddings", "f16"]].concat()).exits(0);
        let [blocks, floats] = ["blocks.gguf", "floats.gguf"].map(|file| sandbox.logits(file, &[]));
        let pairs = || blocks.iter().flatten().zip(floats.iter().flatten());
        let error: f32 = pairs().map(|(a, b)| (a - b).powi(2)).sum();
        let size: f32 = pairs().map(|(_, b)| b.powi(2)).sum();
        // F16 rounds the values, and the activations' rounding can magnify that.
        assert!((error / size).sqrt() < 0.1, "{type_id}: {}", (error / size).sqrt());
        sandbox.run([&pack[..], &["kept.gguf"]].concat()).exits(0);
        let mut kept = Raw::read(sandbox.path("kept.gguf"));
        assert!(kept.tensor(HEAD).data.starts_with(&raw.tensor(HEAD).data), "{type_id}");
    }
}

#[test]
fn a_block_scale_that_is_not_finite_is_found() {
    let sandbox = Sandbox::new();
    let mut raw = foreign(&sandbox, "tq2_0");
    let columns = raw.tensor(EMBEDDING).dimensions[0] as usize;
    // The type, its values and bytes in a block, and the place of a scale's high byte.
    for (type_id, block, bytes, place) in [
        (8, 32, 34, 1),
        (14, 256, 210, 209),
        (12, 256, 144, 3),
        (10, 256, 84, 83),
        (16, 256, 66, 1),
    ] {
        fill(&mut raw, EMBEDDING, type_id, &vec![0; columns / block * bytes]);
        raw.tensor(EMBEDDING).data[100 * bytes + place] = 0xfc;
        raw.write(sandbox.path("bad.gguf"));
        sandbox.run(["verify", "bad.gguf"]).exits(1).says("NaN or infinite");
        sandbox.run(["inspect", "bad.gguf"]).exits(2).says("NaN or infinite");
        sandbox.run(["pack", "bad.gguf", "-o", "out.gguf"]).refuses(EMBEDDING);
    }
}

#[test]
fn values_beyond_the_range_of_a_block_scale_are_refused_or_warned_of() {
    let sandbox = Sandbox::new();
    let mut raw = foreign(&sandbox, "tq2_0");
    let columns = raw.tensor(EMBEDDING).dimensions[0] as usize;
    let mut pack = |factor: f32, kind: &str| {
        let row =
            |factor: f32| (0..columns).flat_map(move |i| (factor * (i as f32).sin()).to_le_bytes());
        fill(&mut raw, EMBEDDING, 0, &Vec::from_iter(row(1.0)));
        raw.tensor(EMBEDDING).data.splice(7 * 4 * columns..8 * 4 * columns, row(factor));
        raw.write(sandbox.path("in.gguf"));
        sandbox.run(["pack", "in.gguf", "--embeddings", kind, "-o", "out.gguf", "--force"])
    };
    for kind in ["f16", "q8_0", "q6_k"] {
        pack(1e10, kind).refuses("a value is too large");
        pack(1e-9, kind).exits(0).says("became zeros, first in row 7");
        // The rows of tokens that were never trained look like this.
        assert!(!pack(1e-21, kind).exits(0).stderr.contains("became zeros"));
    }
}

#[test]
fn a_type_without_a_decoder_is_repacked_but_not_said_to_run() {
    let sandbox = Sandbox::new();
    let mut raw = foreign(&sandbox, "tq2_0");
    let blocks = raw.tensor(EMBEDDING).dimensions[0] as usize / 256;
    fill(&mut raw, EMBEDDING, 16, &vec![1; 66 * blocks]);
    raw.write(sandbox.path("in.gguf"));
    let audit = sandbox.json(["inspect", "in.gguf"]).to_string();
    assert!(audit.contains("tritpack can repack but not run this model"), "{audit}");
    sandbox.run(["pack", "in.gguf", "--verify", "-o", "out.gguf"]).exits(0).says("not decoded");
    sandbox.run(["run", "in.gguf", "-p", "And"]).refuses("IQ2_XXS");
}

#[test]
fn a_foreign_type_id_is_named_with_its_engine() {
    let sandbox = Sandbox::new();
    let mut raw = foreign(&sandbox, "tq1_0");
    for (type_id, meaning) in [
        (37, "I8_S in bitnet.cpp"),
        (38, "TL1 in bitnet.cpp"),
        (39, "TL2 in bitnet.cpp"),
        (42, "TL2 in bitnet.cpp"),
        (31, "Q4_0_4_4 in earlier versions of llama.cpp"),
        (43, "F8_E4M3 in llama.cpp"),
        (142, "IQ2_TN in earlier versions of ik_llama.cpp"),
        (143, "PTQ1_0 in Prism's fork"),
        (219, "IQ1_S_R4 in ik_llama.cpp"),
    ] {
        raw.tensor(UP).type_id = type_id;
        raw.write(sandbox.path("in.gguf"));
        let run = sandbox.run(["pack", "in.gguf"]).refuses(meaning);
        assert!(!run.stderr.contains("damaged"), "{}", run.stderr);
    }
}

#[test]
fn the_audit_names_the_engine_of_a_type_that_is_only_read() {
    let sandbox = Sandbox::new();
    let mut raw = foreign(&sandbox, "tq2_0");
    let blocks = raw.tensor(UP).dimensions[0] as usize / 128;
    fill(&mut raw, UP, 42, &[&[0x00, 0x3c][..], &[0x46; 32]].concat().repeat(blocks));
    raw.write(sandbox.path("in.gguf"));
    let audit = sandbox.json(["inspect", "in.gguf"]).to_string();
    assert!(audit.contains("Q2_0_G128 is a type of Prism's fork of llama.cpp"), "{audit}");
}

#[test]
fn the_order_assumed_for_another_programs_i2_s_is_stated() {
    let sandbox = Sandbox::new();
    let ours = sandbox.convert("bitnet", "i2_s");
    Raw::read_as_foreign(sandbox.path(&ours)).write(sandbox.path("theirs.gguf"));
    for (file, is_assumed) in [(&*ours, false), ("theirs.gguf", true)] {
        let report = sandbox.json(["pack", file, "--dry-run"]).to_string();
        assert_eq!(report.contains("assumed_weight_order"), is_assumed);
    }
}
