//! The stand-ins against what NumPy counted in them.

use std::path::Path;

use tritpack_converter::{Needed, OpenOptions, locate, open};
use tritpack_ternary::{Absmean, Counts, Progress, Rule, Survey};

#[test]
fn every_stand_in_opens_with_the_trits_that_numpy_counted() {
    let testdata = Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata");
    let progress = Progress::default();
    let mut opened = 0;
    for entry in testdata.read_dir().unwrap() {
        let folder = entry.unwrap().path();
        if !folder.join("config.json").exists() {
            continue;
        }
        let location = locate(&folder, Needed::Model, &progress).unwrap();
        let name = location.name.as_str();
        let rule = match name {
            "falcon-e-master" => Some(Rule::Absmean(Absmean::TensorBf16)),
            "bitcpm-master" => Some(Rule::Absmean(Absmean::Row)),
            "ternary-qat" => "128".parse().ok().map(Rule::Absmax),
            _ => None,
        };
        let model =
            open(&location, OpenOptions { rule, ..OpenOptions::default() }, &progress).unwrap();
        model.architecture().expect(name);
        model.ternary.clone().expect(name);
        assert_eq!(model.vocabulary().expect(name).tokens.len(), 512);

        let ternary = model.tensors.iter().filter(|tensor| tensor.is_ternary());
        let counts: Vec<Counts> =
            ternary.map(|t| Survey::of(t, &progress).unwrap().counts).collect();
        let expected = std::fs::read(testdata.join(format!("expected/{name}.json"))).unwrap();
        let expected: serde_json::Value = serde_json::from_slice(&expected).unwrap();
        assert_eq!(counts.iter().map(|c| c.zero).sum::<u64>(), expected["zero_count"], "{name}");
        assert_eq!(
            counts.iter().map(|c| c.negative).sum::<u64>(),
            expected["negative_count"],
            "{name}"
        );
        opened += 1;
    }
    assert!(opened >= 16, "only {opened} stand-ins were found");
}
