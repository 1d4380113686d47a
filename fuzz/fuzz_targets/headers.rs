//! GGUF headers, with architectures, tokenizers and the keys of a split.
//!
//! Each part of an input is a file's size in three bytes, then its start. Zeros make up the rest,
//! so that mutations fall on the header.
#![no_main]

use std::fs::File;
use std::io::Write;

use tritpack_fuzz::{NEXT_PART, open_gguf, plan, single_threaded};
use tritpack_packer::{Format, PlanOptions};

libfuzzer_sys::fuzz_target!(init: single_threaded(), |input: &[u8]| {
    repack(input);
});

fn repack(mut input: &[u8]) -> Option<()> {
    let folder = tempfile::tempdir().unwrap();
    let mut parts = Vec::new();
    while let Some(end) = input.windows(NEXT_PART.len()).position(|bytes| bytes == NEXT_PART) {
        parts.push(&input[..end]);
        input = &input[end + NEXT_PART.len()..];
    }
    parts.push(input);
    let path = |index: usize| match parts.len() {
        1 => folder.path().join("model.gguf"),
        count => folder.path().join(format!("model-{:05}-of-{count:05}.gguf", index + 1)),
    };
    for (index, part) in parts.iter().enumerate() {
        let (&[a, b, c], start) = part.split_first_chunk()?;
        let mut file = File::create(path(index)).unwrap();
        file.write_all(start).unwrap();
        file.set_len(u64::from_le_bytes([a, b, c & 0x1f, 0, 0, 0, 0, 0])).unwrap();
    }
    plan(&open_gguf(&path(0)).ok()?, Format::Bitcos, &PlanOptions::default()).ok().map(drop)
}
