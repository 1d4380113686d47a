//! Every value of every JSON file, replaced in turn by each kind of nonsense. Mutating bytes seldom
//! leaves JSON valid, so this reaches what the fuzzer is slow to.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tritpack_converter::{Needed, OpenOptions, locate, open};
use tritpack_ternary::{ErrorKind, Progress};

/// The place of each value in `value`. Long tables are all alike, so three entries stand for each.
fn pointers(value: &Value, place: String, out: &mut Vec<String>) {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(map) => map.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(list) => list.iter().enumerate().map(|(i, c)| (i.to_string(), c)).collect(),
        _ => Vec::new(),
    };
    let count = if children.len() > 40 { 3 } else { children.len() };
    for (key, child) in children.into_iter().take(count) {
        pointers(child, format!("{place}/{}", key.replace('~', "~0").replace('/', "~1")), out);
    }
    out.push(place);
}

#[test]
fn any_odd_value_in_any_file_opens_or_is_refused() {
    let odd =
        json!([null, true, 0, 1, -1, 0.5, 4_294_967_295_u32, 1e300, "", "é/..", [], [[]], {}]);
    let progress = Progress::default();
    let mut refused = 0;
    for (model, name) in [
        ("bitcpm", "config.json"),
        ("bonsai-mlx", "config.json"),
        ("bonsai2", "config.json"),
        ("bonsai2", "hadamard_packing.json"),
        ("maple-mlx", "config.json"),
        ("catq-moe-fused", "config.json"),
        ("llama3", "config.json"),
        ("onebit", "tokenizer_config.json"),
        ("bitnet-master", "model.safetensors.index.json"),
        ("bitnet-master", "tokenizer.json"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let original = Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata").join(model);
        for file in original.read_dir().unwrap().map(Result::unwrap) {
            fs::write(folder.path().join(file.file_name()), fs::read(file.path()).unwrap())
                .unwrap();
        }
        let location = locate(folder.path(), Needed::Model, &progress).unwrap();
        let path = folder.path().join(name);
        let clean: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let mut places = Vec::new();
        pointers(&clean, String::new(), &mut places);
        for place in &places {
            for value in odd.as_array().unwrap() {
                let mut changed = clean.clone();
                *changed.pointer_mut(place).unwrap() = value.clone();
                fs::write(&path, changed.to_string()).unwrap();
                let opened = open(&location, OpenOptions::default(), &progress);
                if let Err(error) = opened.and_then(|m| m.architecture.and(m.vocabulary)) {
                    assert_eq!(
                        error.kind(),
                        ErrorKind::Refused,
                        "{name}{place} = {value}: {error}"
                    );
                    refused += 1;
                }
            }
        }
    }
    assert!(refused > 1000, "only {refused} were refused");
}
