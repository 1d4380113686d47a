//! Each ternary format, BITCOS streams, and zstd frames with their seek table.
//!
//! An input is a byte that picks the format to repack to, then a small file.
#![no_main]

use tritpack_fuzz::{open_gguf, plan, single_threaded, write};
use tritpack_packer::{Format, PlanOptions};
use tritpack_ternary::Tensor;

libfuzzer_sys::fuzz_target!(init: single_threaded(), |input: &[u8]| {
    repack(input);
});

fn repack(input: &[u8]) -> Option<()> {
    let ((&choice, file), folder) = (input.split_first()?, tempfile::tempdir().unwrap());
    let path = folder.path().join("model.gguf");
    std::fs::write(&path, file).unwrap();
    let model = open_gguf(&path).ok()?;
    let format = Format::ALL[usize::from(choice) % Format::ALL.len()];
    let plan = plan(&model, format, &PlanOptions::default()).ok()?;
    let copy = write(&plan, folder.path(), false).ok()?.remove(0);
    assert_eq!(copy.metadata().unwrap().len(), plan.file_bytes());
    let copy = open_gguf(&copy).expect("what was written opens");
    for tensor in model.tensors.iter().filter(|tensor| tensor.is_ternary()) {
        let copied = copy.tensor(&tensor.name).expect("no tensor is lost");
        assert!(signs(tensor) == signs(copied), "the trits of {} changed", tensor.name);
    }
    Some(())
}

fn signs(tensor: &Tensor) -> Vec<Option<std::cmp::Ordering>> {
    tensor.values().unwrap().iter().map(|value| value.partial_cmp(&0.0)).collect()
}
