//! Fills `corpus/` with inputs for each target, made from the stand-ins.

use std::fs;
use std::path::Path;

use tritpack_fuzz::{NEXT_PART, open_checkpoint, plan, testdata, write};
use tritpack_packer::{Format, PlanOptions};
use tritpack_ternary::{Error, Model, Shape, Tensor};

/// The stand-ins that are quick to read. Between them they have every graph and kind of storage.
const MODELS: [&str; 9] = [
    "bitcpm",
    "bitnet-master",
    "bonsai-mlx",
    "catq-moe",
    "catq-moe-fused",
    "falcon3",
    "onebit",
    "paretoq-clip",
    "trilm",
];

fn main() {
    for name in MODELS {
        seed_checkpoint(name);
        let model = open_checkpoint(&testdata().join(name)).unwrap();
        seed_headers(&model);
        seed_tensors(&model);
    }
    let rope = fs::read(testdata().join("llama3/config.json")).unwrap();
    let pieces = fs::read(testdata().join("sentencepiece-as-json/tokenizer.json")).unwrap();
    save("checkpoint", "llama3-rope", &[b"trilm/config.json\n", &rope]);
    save("checkpoint", "pieces", &[b"paretoq/tokenizer.json\n", &pieces]);
}

fn save(target: &str, name: &str, pieces: &[&[u8]]) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    fs::write(corpus.join(name), pieces.concat()).unwrap();
}

/// The bytes of each part, or none if `format` does not hold the model.
fn files(model: &Model, format: Format, split_size: Option<u64>, zstd: bool) -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let plan = plan(model, format, &PlanOptions { split_size, ..PlanOptions::default() });
    let parts = plan.into_iter().flat_map(|plan| write(&plan, folder.path(), zstd).unwrap());
    parts.map(|part| fs::read(part).unwrap()).collect()
}

fn seed_checkpoint(model: &str) {
    for file in testdata().join(model).read_dir().unwrap().flatten() {
        let name = file.file_name().into_string().unwrap();
        let bytes = fs::read(file.path()).unwrap();
        let content = match name.rsplit_once('.').unwrap().1 {
            "safetensors" => {
                &bytes[8..][..u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize]
            }
            "bin" => continue,
            _ => &bytes,
        };
        save(
            "checkpoint",
            &format!("{model}-{name}"),
            &[format!("{model}/{name}\n").as_bytes(), content],
        );
    }
}

fn seed_headers(model: &Model) {
    for (format, split_size) in
        [(Format::Bitcos, None), (Format::F16, None), (Format::Q2_0, Some(100_000))]
    {
        let parts = files(model, format, split_size, false).into_iter().map(|file| {
            // The directory comes last in a header, and its last name ends like this.
            let start = &file[..file.len().min(1 << 15)];
            let end = start.windows(7).rposition(|bytes| bytes == b".weight").unwrap_or(0) + 80;
            [&(file.len() as u32).to_le_bytes()[..3], &start[..end.min(start.len())]].concat()
        });
        let parts: Vec<Vec<u8>> = parts.collect();
        save("headers", &format!("{}-{format}", model.name), &[&parts.join(NEXT_PART)]);
    }
}

/// Files of nothing but the first rows of one projection.
fn seed_tensors(model: &Model) {
    let Some(tensor) = model.tensor("blk.0.ffn_up.weight") else { return };
    let shape = Shape::of(&[4, tensor.shape.columns()]).unwrap();
    let unknown = Error::unsupported(tritpack_ternary::Code::UnknownArchitecture, "only a tensor");
    let model = Model {
        tensors: vec![Tensor { shape, ..tensor.clone() }],
        architecture: Err(unknown.clone()),
        vocabulary: Err(unknown),
        ..model.clone()
    };
    for (choice, &format) in (1..).zip(Format::ALL) {
        for zstd in [false, true] {
            for file in files(&model, format, None, zstd) {
                save("tensors", &format!("{}-{format}-{zstd}", model.name), &[&[choice], &file]);
            }
        }
    }
}
