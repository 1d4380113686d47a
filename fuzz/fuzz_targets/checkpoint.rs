//! Configs, shard indexes, safetensors headers and tokenizers.
//!
//! An input is a line such as `bitnet/config.json`, then what replaces that file of that stand-in.
//! For safetensors it replaces only the header.
#![no_main]

use std::fs;

use tritpack_fuzz::{open_checkpoint, plan, single_threaded, testdata};
use tritpack_packer::{Format, PlanOptions};

libfuzzer_sys::fuzz_target!(init: single_threaded(), |input: &[u8]| {
    convert(input);
});

fn convert(input: &[u8]) -> Option<()> {
    let (line, content) = input.split_at(input.iter().position(|&byte| byte == b'\n')? + 1);
    let (model, name) = str::from_utf8(line).ok()?.trim_end().split_once('/')?;
    if !model.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') || name.contains(['/', '\\']) {
        return None;
    }
    let original = testdata().join(model);
    let folder = tempfile::tempdir().unwrap();
    for file in original.read_dir().ok()?.flatten().filter(|file| file.file_name() != name) {
        fs::copy(file.path(), folder.path().join(file.file_name())).ok()?;
    }
    let mut content = content.to_vec();
    if name.ends_with(".safetensors") {
        let file = fs::read(original.join(name)).ok()?;
        let data = &file[8 + u64::from_le_bytes(*file.first_chunk()?) as usize..];
        content = [&(content.len() as u64).to_le_bytes()[..], &content, data].concat();
    }
    fs::write(folder.path().join(name), content).ok()?;
    plan(&open_checkpoint(folder.path()).ok()?, Format::Bitcos, &PlanOptions::default())
        .ok()
        .map(drop)
}
