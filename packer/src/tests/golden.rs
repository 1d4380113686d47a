//! Our bytes against those of each type's owner.

use serde_json::Value;
use tritpack_ternary::{Data, Encoding, Extent, Float, ReadAt, Tensor};

use super::{from_hex, model, plan, tensor, testdata, write};
use crate::layout::TYPES;
use crate::{Format, PlanOptions, Stored};

fn cases(kind: &str) -> Vec<Value> {
    testdata("golden/blocks.json")[kind].as_array().unwrap().clone()
}

/// The case's weights, with each scale passed through `stored`.
fn source(case: &Value, stored: impl Fn(f32) -> f32) -> Tensor {
    let dimensions: Vec<usize> = serde_json::from_value(case["shape"].clone()).unwrap();
    let scales: Vec<f32> = serde_json::from_value(case["scales"].clone()).unwrap();
    let trit = |symbol| "-0+".find(symbol).unwrap() as i8 - 1;
    let trits: Vec<i8> = case["trits"].as_str().unwrap().chars().map(trit).collect();
    let columns = dimensions[dimensions.len() - 1];
    let span = case["weights_per_scale"].as_u64();
    let (span, width) = (span.unwrap() as usize, columns.min(span.unwrap() as usize));
    tensor("w", &dimensions, &trits, width, |row, group| {
        stored(scales[(row * columns + group * width) / span])
    })
}

fn bytes(stored: &Stored) -> Vec<u8> {
    let mut bytes = vec![0; stored.bytes.size() as usize];
    stored.bytes.read_at(0, &mut bytes).unwrap();
    bytes
}

fn read_as(name: &str, like: &Tensor, bytes: Vec<u8>) -> Tensor {
    let packed = TYPES.iter().find(|packed| packed.label().name == name).unwrap();
    assert_eq!(packed.cost(&like.shape).unwrap().bytes(), bytes.len() as u64);
    like.with_data(Data::Ternary(packed.open(Extent::whole(bytes))))
}

#[test]
fn we_write_the_bytes_of_the_reference_quantizers() {
    let mut formats = std::collections::HashSet::new();
    for case in cases("cases") {
        let format = match case["type"].as_str().unwrap() {
            // This one is read, and never written.
            "IQ2_BN_R4" => continue,
            name => name.parse().unwrap(),
        };
        let model = model(vec![source(&case, |scale| scale)]);
        let (gguf, _folder) = write(&plan(&model, format, &PlanOptions::default()).unwrap(), false);
        assert_eq!(bytes(&gguf.stored()[0]), from_hex(&case["hex"]), "{format} {}", case["name"]);
        assert_eq!(gguf.stored()[0].type_id, case["type_id"]);
        formats.insert(format);
    }
    assert_eq!(formats.len(), 7, "the other formats have tests of their own");
}

#[test]
fn we_read_the_bytes_of_the_reference_quantizers_quirks_included() {
    for case in [cases("cases"), cases("quirks")].concat() {
        let name = case["type"].as_str().unwrap();
        let float = if name.starts_with("IQ2") || name == "I2_S" { Float::F32 } else { Float::F16 };
        let expected = source(&case, |scale| {
            let mut bytes = Vec::new();
            let mut rounded = [0.0];
            float.encode(&[scale], &mut bytes);
            float.decode(&bytes, &mut rounded);
            rounded[0]
        });
        let read = read_as(name, &expected, from_hex(&case["hex"]));
        let values = expected.values().unwrap();
        for (row, expected) in values.chunks(read.shape.columns()).enumerate() {
            let mut values = vec![0.0; expected.len()];
            read.read_values(row..row + 1, &mut values).unwrap();
            assert_eq!(values, expected, "{name} {}", case["name"]);
        }
    }
}

/// No quantizer for these could be run, so the bytes are put together from the published layouts.
#[test]
fn prisms_group_128_types_follow_their_published_layouts() {
    let mut random = fastrand::Rng::with_seed(1);
    let trits: Vec<i8> = (0..128).map(|_| random.i8(-1..=1)).collect();
    let expected = tensor("w", &[1, 128], &trits, 128, |_, _| 0.5);
    let half = [0x00, 0x38];
    let code = |e: usize| (trits[e] + 1) as u32;
    let two_bit = (0..32).map(|b| (0..4).map(|k| code(4 * b + k) << (2 * k)).sum::<u32>() as u8);
    let base3 = [(0, 16, 5), (80, 8, 5), (120, 2, 4)].into_iter().flat_map(|(first, n, digits)| {
        (0..n).map(move |b| {
            let value: u32 =
                (0..digits).map(|k| code(first + b + n * k) * [81, 27, 9, 3, 1][k]).sum();
            (256 * value).div_ceil(243) as u8
        })
    });
    let two_bit: Vec<u8> = half.into_iter().chain(two_bit).collect();
    let types = [
        ("PQ2_0", two_bit.clone()),
        ("Q2_0_G128", two_bit),
        ("PTQ1_0", base3.chain(half).collect()),
    ];
    for (name, bytes) in types {
        assert_eq!(read_as(name, &expected, bytes).values().unwrap(), expected.values().unwrap());
    }
}

/// The first 256 weights of `blk.0.ffn_down.weight` in prism-ml/Ternary-Bonsai-2-27B-gguf at
/// 6ed5e12b (Apache-2.0), as recorded by dmitrii-f-t27/trinity-memory.
#[test]
fn either_of_prisms_published_types_repacks_to_the_bytes_of_the_other() {
    let two_bit = from_hex(&Value::from(concat!(
        "e521525069454a1a06061486260248a010168a092240a25951a48a98054545502902",
        "7d224508a529642690186182010588aa040560aa11a5258565166829089a20414501",
    )));
    let base3 = from_hex(&Value::from(concat!(
        "e64b5f784d45796fa4d1c356a8750457df18c8dc59de99a6a2abe521",
        "5f794e8355d0421c6059c9e464f2ca03728cf926a08c33b35f727d22",
    )));
    let like = tensor("w", &[1, 256], &[0; 256], 128, |_, _| 0.0);
    for (from, stored, to, expected, file_type) in [
        ("PQ2_0", &two_bit, Format::Ptq1_0, &base3, 143),
        ("PTQ1_0", &base3, Format::Pq2_0, &two_bit, 141),
    ] {
        let model = model(vec![read_as(from, &like, stored.clone())]);
        let (gguf, _folder) = write(&plan(&model, to, &PlanOptions::default()).unwrap(), false);
        assert_eq!(&bytes(&gguf.stored()[0]), expected, "{to}");
        assert_eq!(gguf.metadata().require::<u32>("general.file_type").unwrap(), file_type);
    }
}

#[test]
fn bitcos_is_the_example_of_its_specification() {
    let model = model(vec![tensor("w", &[1, 8], &[1, 1, 1, 1, -1, 0, -1, 1], 8, |_, _| 0.5)]);
    let plan = plan(&model, Format::Bitcos, &PlanOptions::default()).unwrap();
    let (gguf, _folder) = write(&plan, false);
    let stored: Vec<_> = gguf.stored().iter().map(|s| (&s.name[..], s.type_id, bytes(s))).collect();
    let expected = [
        ("w.presence", 24, vec![0xdf, 0, 0, 0, 0, 0, 0, 0]),
        ("w.signs", 24, vec![0x30, 0, 0, 0, 0, 0, 0, 0]),
        ("w.scales", 1, vec![0x00, 0x38]),
    ];
    assert_eq!(stored, expected);
    for (key, value) in [("columns", 8), ("group_columns", 8), ("group_rows", 1)] {
        assert_eq!(gguf.metadata().require::<Vec<u32>>(&format!("bitcos.{key}")).unwrap(), [value]);
    }
}

fn decode(encoding: Encoding, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / encoding.block_bytes * encoding.block];
    encoding.decode(bytes, &mut values).unwrap();
    values
}

#[test]
fn dense_types_decode_and_encode_as_in_gguf_py() {
    let mut names = Vec::new();
    for case in testdata("upstream/dense.json").as_array().unwrap() {
        let encoding = Encoding::from_id(case["type_id"].as_u64().unwrap() as u32).unwrap();
        let values = decode(Encoding::F32, &from_hex(&case["values_hex"]));
        assert_eq!(decode(encoding, &from_hex(&case["hex"])), values, "{}", encoding.name);
        names.push(encoding.name);

        let mut q8_0 = Vec::new();
        let mut q6_k = Vec::new();
        Encoding::Q8_0.encode(&values, &mut q8_0);
        assert_eq!(q8_0, from_hex(&case["q8_0_hex"]));
        // gguf-py cannot write Q6_K, but the decoder has just been shown to be the same as its.
        Encoding::Q6_K.encode(&values, &mut q6_k);
        let errors = decode(Encoding::Q6_K, &q6_k).into_iter().zip(&values).map(|(a, b)| a - b);
        let squares =
            errors.map(|e| e * e).sum::<f32>() / values.iter().map(|v| v * v).sum::<f32>();
        // ggml's own quantizer leaves about 1.8% on normally distributed weights.
        assert!(squares.sqrt() < 0.022, "{}", squares.sqrt());
    }
    assert_eq!(names, ["Q4_K", "Q6_K", "Q8_0"]);
}

#[test]
fn every_decoded_block_type_gives_its_owners_values() {
    let mut ids = Vec::new();
    for case in testdata("upstream/dense-blocks.json").as_array().unwrap() {
        let encoding = Encoding::from_id(case["type_id"].as_u64().unwrap() as u32).unwrap();
        let row = from_hex(&case["hex"]);
        let expected = decode(Encoding::F32, &from_hex(&case["values_hex"]));
        assert_eq!(row.len(), encoding.bytes(expected.len()), "{}", encoding.name);
        let mut expected = expected.chunks(16);
        let outcome = encoding.for_groups(&row, |group| {
            // ik_llama.cpp decodes this type by a cubic, but multiplies by its rounded values.
            let tolerance = if encoding.name == "IQ6_K" { 0.51 * group.scale.abs() } else { 0.0 };
            for (code, expected) in group.codes.into_iter().zip(expected.next().unwrap()) {
                let found = f32::from(code) * group.scale - group.offset;
                assert!(
                    (found - expected).abs() <= tolerance,
                    "{}: {found} for {expected}",
                    encoding.name
                );
            }
        });
        assert!(outcome.is_ok() && expected.next().is_none());
        ids.push(encoding.id);
    }
    ids.sort_unstable();
    let is_decoded = |encoding: &Encoding| encoding.block > 1 && encoding.check_decodable().is_ok();
    let decoded = (0..400).filter_map(Encoding::from_id).filter(is_decoded);
    assert_eq!(ids, Vec::from_iter(decoded.map(|encoding| encoding.id)));
}
