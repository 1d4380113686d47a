//! GGUF files that are cut, inconsistent or past a limit: exit 2, the cause, and no output.

use std::fs;

use tritpack::{Context, ConvertOptions, ErrorKind, Progress, Source};
use tritpack_packer::Gguf;

use super::UP;
use super::raw::{Raw, array, number, text};
use crate::support::{Sandbox, testdata};

#[track_caller]
fn assert_refused(sandbox: &Sandbox, file: &str, cause: &str) {
    sandbox.run(["pack", file, "--format", "f16", "-o", "out"]).refuses(cause);
    assert_eq!(fs::read_dir(sandbox.path("out")).into_iter().flatten().count(), 0, "{cause}");
}

type Case<T> = (&'static str, fn(&mut T));

fn assert_each_refused(model: &str, format: &str, cases: &[Case<Raw>]) {
    let sandbox = Sandbox::new();
    let file = sandbox.path(&sandbox.convert(model, format));
    for (cause, damage) in cases {
        let mut raw = Raw::read_as_foreign(&file);
        damage(&mut raw);
        raw.write(sandbox.path("bad.gguf"));
        assert_refused(&sandbox, "bad.gguf", cause);
    }
}

/// A complete file of a few hundred bytes, with one BITCOS tensor.
fn tiny(sandbox: &Sandbox, name: &str) -> Vec<u8> {
    let mut raw = Raw::default();
    raw.add(UP, &[128, 2], 142, [&[0x00, 0x3c][..], &[0x46; 32]].concat().repeat(2));
    raw.write(sandbox.path("seed.gguf"));
    sandbox.run(["pack", "seed.gguf", "-o", name]).exits(0);
    fs::read(sandbox.path(name)).unwrap()
}

#[test]
fn a_file_cut_at_any_byte_does_not_open() {
    let sandbox = Sandbox::new();
    let plain = tiny(&sandbox, "tiny.gguf");
    let compressed = tiny(&sandbox, "tiny.gguf.zst");
    let path = sandbox.path("cut.gguf");
    for file in [plain, compressed] {
        for length in 0..file.len() {
            fs::write(&path, &file[..length]).unwrap();
            match Gguf::open(&path, &Progress::default()) {
                Err(error) => assert_eq!(error.kind(), ErrorKind::Refused, "{length}: {error}"),
                // Without the seek table of its one frame, it is a whole plain zstd stream.
                Ok(_) => assert_eq!((file[0], file.len() - length), (0x28, 25)),
            }
        }
    }
}

#[test]
fn no_changed_byte_panics_or_passes_for_a_fault() {
    let sandbox = Sandbox::new();
    let source = Source::new(sandbox.path("changed.gguf"));
    let context = Context::default();
    let options = ConvertOptions::default().dry_run(true);
    for file in [tiny(&sandbox, "tiny.gguf"), tiny(&sandbox, "tiny.gguf.zst")] {
        for (place, change) in (0..file.len()).flat_map(|place| [(place, 0x01), (place, 0xff)]) {
            let mut changed = file.clone();
            changed[place] ^= change;
            fs::write(source.path(), changed).unwrap();
            if let Err(error) = tritpack::pack(&source, &options, &context) {
                assert_eq!(error.kind(), ErrorKind::Refused, "{place}: {error}");
            }
        }
    }
}

#[test]
fn a_wrong_start_is_named_for_what_it_is() {
    let sandbox = Sandbox::new();
    let file = tiny(&sandbox, "tiny.gguf");
    let cases: [Case<Vec<u8>>; 8] = [
        ("Git LFS", |file| *file = b"version https://git-lfs.github.com/spec/v1\n".to_vec()),
        ("HTML", |file| *file = b"<!DOCTYPE html><title>Sign in</title>".to_vec()),
        ("not a GGUF", |file| file[0] = b'g'),
        ("big-endian", |file| file[4..8].reverse()),
        ("version 4", |file| file[4] = 4),
        ("the number of tensors", |file| file[8..16].fill(0xff)),
        ("the number of metadata keys", |file| file[16..24].fill(0xff)),
        ("the header's size", |file| file[24..32].fill(0xff)),
    ];
    for (cause, damage) in cases {
        let mut damaged = file.clone();
        damage(&mut damaged);
        fs::write(sandbox.path("bad.gguf"), damaged).unwrap();
        assert_refused(&sandbox, "bad.gguf", cause);
    }
}

#[test]
fn an_inconsistent_header_is_refused() {
    let cases: &[Case<Raw>] = &[
        ("appears twice", |raw| raw.keys.push(raw.keys[0].clone())),
        ("not a power of two", |raw| raw.set("general.alignment", number(48))),
        ("metadata values", |raw| raw.set("many", array(0, 1 << 60, &[]))),
        ("cut short", |raw| raw.set("many", array(4, 7_000_000, &[]))),
        ("nested arrays", |raw| {
            raw.set("deep", (0..9).fold(array(0, 0, &[]), |inner, _| array(9, 1, &inner[4..])));
        }),
        ("overlaps", |raw| raw.tensor(UP).shift = -32),
        ("not aligned", |raw| raw.tensors[0].shift = 1),
        ("cut short", |raw| raw.tensor(UP).shift = i64::MIN),
        ("two tensors have this name", |raw| raw.tensors[0].name = UP.into()),
        ("type id 999", |raw| raw.tensor(UP).type_id = 999),
        ("5 dimensions", |raw| raw.tensor(UP).dimensions.extend([1; 3])),
        ("not a multiple of 256", |raw| raw.tensor(UP).dimensions[0] = 255),
        ("the number of rows", |raw| raw.tensor(UP).dimensions[1] = u64::MAX),
        ("cut short", |raw| raw.tensors[0].dimensions.fill(1 << 40)),
        ("a dimension is zero", |raw| raw.tensors[0].dimensions[0] = 0),
    ];
    assert_each_refused("falcon3", "tq2_0", cases);
}

#[test]
fn weights_that_are_no_trits_are_refused() {
    let cases: &[Case<Raw>] = &[
        ("code 3", |raw| raw.tensor(UP).data[9] = 0xff),
        ("a scale is inf", |raw| raw.tensor(UP).data[64..66].copy_from_slice(&[0x00, 0x7c])),
        ("NaN", |raw| raw.tensor("output_norm.weight").data[..4].fill(0xff)),
        ("the scale is 0", |raw| raw.add("blk.0.ffn_up.scale", &[1], 0, vec![0; 4])),
        ("no ternary tensor", |raw| raw.tensors.retain(|tensor| tensor.type_id != 35)),
    ];
    assert_each_refused("falcon3", "tq2_0", cases);
}

#[test]
fn bitcos_streams_that_disagree_are_refused() {
    const PRESENCE: &str = "blk.0.ffn_up.weight.presence";
    const SIGNS: &str = "blk.0.ffn_up.weight.signs";
    const SCALES: &str = "blk.0.ffn_up.weight.scales";
    fn set_first(raw: &mut Raw, key: &str, value: u32) {
        let mut array = raw.get(key).unwrap();
        array[16..20].copy_from_slice(&value.to_le_bytes());
        raw.set(key, array);
    }
    let cases: &[Case<Raw>] = &[
        ("BITCOS version 2", |raw| raw.set("bitcos.version", number(2))),
        ("differ in length", |raw| raw.set("bitcos.columns", array(4, 0, &[]))),
        ("wrong type", |raw| raw.set("bitcos.tensors", text(UP))),
        ("do not fit", |raw| set_first(raw, "bitcos.group_rows", 0)),
        ("do not fit", |raw| set_first(raw, "bitcos.group_columns", 73)),
        ("wrong type, or is not", |raw| set_first(raw, "bitcos.columns", 129)),
        ("`.signs` tensor is missing", |raw| raw.tensors.retain(|tensor| tensor.name != SIGNS)),
        ("both as BITCOS and as itself", |raw| raw.add(UP, &[1], 0, vec![0; 4])),
        // The rows hold 72 weights in 16 bytes.
        ("presence bits past its end", |raw| raw.tensor(PRESENCE).data[9] = 1),
        ("signs take", |raw| raw.tensor(SIGNS).dimensions[0] -= 8),
        ("sign bits past", |raw| {
            let signs = raw.tensor(SIGNS);
            signs.data[signs.dimensions[0] as usize - 1] |= 0x80;
        }),
        ("negative scale", |raw| raw.tensor(SCALES).data[1] |= 0x80),
        ("scales are not floats", |raw| raw.tensor(SCALES).type_id = 25),
    ];
    assert_each_refused("trilm", "bitcos", cases);
}

#[test]
fn repacking_does_not_give_damaged_weights_a_fresh_digest() {
    let sandbox = Sandbox::new();
    let mut raw = Raw::read(sandbox.path(&sandbox.convert("falcon3", "tq1_0")));
    raw.tensor(UP).data[0] ^= 0x40;
    raw.write(sandbox.path("flipped.gguf"));
    assert_refused(&sandbox, "flipped.gguf", "`blk.0.ffn_up.weight`: its bytes do not match");
}

#[test]
fn a_split_must_be_whole_and_opened_by_its_first_part() {
    let sandbox = Sandbox::new();
    let report = sandbox.json(["convert", &testdata("trilm"), "--split-size", "80K"]);
    let parts: Vec<String> = serde_json::from_value(report["outputs"][0]["parts"].clone()).unwrap();
    assert_refused(&sandbox, &parts[1], &format!("give `{}`", parts[0]));
    fs::copy(sandbox.path(&parts[0]), sandbox.path("renamed.gguf")).unwrap();
    assert_refused(&sandbox, "renamed.gguf", "found by its name");
    fs::copy(sandbox.path(&parts[2]), sandbox.path(&parts[1])).unwrap();
    assert_refused(&sandbox, &parts[0], "not part 2");
    fs::remove_file(sandbox.path(&parts[1])).unwrap();
    assert_refused(&sandbox, &parts[0], "part 2 of");
}

#[test]
fn zstd_bombs_and_absurd_seek_tables_are_refused() {
    let sandbox = Sandbox::new();
    let frame = zstd::encode_all(&[0; 1 << 20][..], 1).unwrap();
    fs::write(sandbox.path("bomb.gguf.zst"), frame.repeat(1000)).unwrap();
    assert_refused(&sandbox, "bomb.gguf.zst", "zstd expansion");

    let mut file = tiny(&sandbox, "tiny.gguf.zst");
    let end = file.len();
    file[end - 9..end - 5].copy_from_slice(&0x0800_0000_u32.to_le_bytes());
    fs::write(sandbox.path("table.gguf.zst"), file).unwrap();
    assert_refused(&sandbox, "table.gguf.zst", "above the limit");
}
