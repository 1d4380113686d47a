//! The `prism.hadamard.*` keys, as llama.cpp's `load_hparams_hadamard` reads them.

use std::collections::{BTreeMap, BTreeSet};

use tritpack_ternary::graph_keys::KeyReader;
use tritpack_ternary::{
    Architecture, Code, Error, HeadOrder, Metadata, Mixer, Result, Slot, TensorId, Value, ValueType,
};

use super::fused;

pub(super) const PREFIX: &str = "prism.hadamard.";
const VERSION: &str = "prism.hadamard.version";
const TIED: &str = "prism.hadamard.tied_output";
const BLOCK: &str = "prism.hadamard.block_size";
const TRANSFORM: &str = "prism.hadamard.transform";
const AXIS: &str = "prism.hadamard.axis";
const SIGN_MODE: &str = "prism.hadamard.sign_mode";
const SIGN_WIDTHS: &str = "prism.hadamard.sign_widths";
const SIGNS: &str = "prism.hadamard.sign_values";
const MULTIPLIED: &str = "prism.hadamard.weight_names";
const LOOKED_UP: &str = "prism.hadamard.inverse_weight_names";
const GROUPED: &str = "prism.hadamard.gdn_v_grouped";

pub(super) const KEYS: [&str; 11] = [
    VERSION,
    TIED,
    BLOCK,
    TRANSFORM,
    AXIS,
    SIGN_MODE,
    SIGN_WIDTHS,
    SIGNS,
    MULTIPLIED,
    LOOKED_UP,
    GROUPED,
];

/// The keys that have only one value.
const FIXED: [(&str, &str); 2] =
    [(TRANSFORM, "normalized-sylvester-walsh-hadamard"), (AXIS, "input-last-dimension")];

fn unsupported(metadata: &Metadata, key: &str) -> Error {
    KeyReader::new(metadata, "").unsupported(key)
}

/// Whether the embedding is rotated and is also the head, which only version 2 allows.
fn is_tied(architecture: &Architecture) -> bool {
    architecture.settings.tied && architecture.is_rotated(architecture.head())
}

/// Adds the rotation that `metadata` describes, if it describes one.
pub(super) fn read(metadata: &Metadata, architecture: &mut Architecture) -> Result<()> {
    if !KEYS.iter().any(|key| metadata.value(key).is_some()) {
        return Ok(());
    }
    let version: u32 = metadata.require(VERSION)?;
    if !(1..=2).contains(&version) {
        return Err(unsupported(metadata, VERSION));
    }
    for (key, expected) in FIXED {
        if metadata.require::<&str>(key)? != expected {
            return Err(unsupported(metadata, key));
        }
    }
    let signs = match metadata.require(SIGN_MODE)? {
        "identity" => None,
        "explicit" => Some(read_signs(metadata)?),
        _ => return Err(unsupported(metadata, SIGN_MODE)),
    };
    let matrices = read_matrices(metadata, architecture)?;
    architecture.add_hadamard(metadata.require(BLOCK)?, signs, matrices)?;
    let names = fused::separate_names(architecture, metadata.require(MULTIPLIED)?);
    let in_drafts = names.iter().filter(|name| architecture.is_for_drafts(name));
    let in_drafts = in_drafts.filter_map(|name| TensorId::from_gguf(name)).collect();
    if let Some(hadamard) = &mut architecture.hadamard {
        hadamard.in_drafts = in_drafts;
    }

    let tied = is_tied(architecture);
    if (version == 2) != tied || metadata.get(TIED)?.unwrap_or(false) != tied {
        let message = format!(
            "`{TIED}` and version 2 belong just where the rotated embedding is also the head"
        );
        return Err(Error::inconsistent(message));
    }
    if metadata.get(GROUPED)?.unwrap_or(false) {
        for index in 0..architecture.layers.len() {
            let is_rotated = architecture.is_rotated(Slot::DeltaOutput.in_layer(index));
            if let (true, Mixer::DeltaNet(net)) =
                (is_rotated, &mut architecture.layers[index].mixer)
            {
                net.output_order = HeadOrder::Grouped;
            }
        }
    }
    Ok(())
}

fn read_signs(metadata: &Metadata) -> Result<BTreeMap<usize, Vec<f32>>> {
    let widths: Vec<usize> = metadata.require(SIGN_WIDTHS)?;
    let values: Vec<i64> = metadata.require(SIGNS)?;
    let mismatch =
        || Error::inconsistent(format!("`{SIGNS}` must have one list for each of `{SIGN_WIDTHS}`"));
    let mut rest = &values[..];
    let mut signs = BTreeMap::new();
    for width in widths {
        let own = rest.split_off(..width).ok_or_else(mismatch)?;
        if signs.insert(width, own.iter().map(|&sign| sign as f32).collect()).is_some() {
            return Err(mismatch());
        }
    }
    if rest.is_empty() { Ok(signs) } else { Err(mismatch()) }
}

fn read_matrices(metadata: &Metadata, architecture: &Architecture) -> Result<BTreeSet<TensorId>> {
    let mut matrices = BTreeSet::new();
    let lists = [
        (MULTIPLIED, metadata.require(MULTIPLIED)?),
        (LOOKED_UP, metadata.get(LOOKED_UP)?.unwrap_or_default()),
    ];
    for (key, names) in lists {
        let names = fused::separate_names(architecture, names);
        for name in names.iter().filter(|name| !architecture.is_for_drafts(name)) {
            let id = TensorId::from_gguf(name);
            let id = id.filter(|id| (id.slot == Slot::Embedding) == (key == LOOKED_UP));
            matrices.insert(id.ok_or_else(|| {
                let message = format!("`{key}` lists it, which is not supported");
                Error::unsupported(Code::UnsupportedSetting, message).in_tensor(name)
            })?);
        }
    }
    Ok(matrices)
}

pub(super) fn write(architecture: &Architecture, metadata: &mut Metadata) {
    let Some(hadamard) = &architecture.hadamard else { return };
    let tied = is_tied(architecture);
    metadata.set_count(VERSION, if tied { 2 } else { 1 });
    if tied {
        metadata.set(TIED, Value::Bool(true));
    }
    metadata.set_count(BLOCK, hadamard.block);
    FIXED.into_iter().for_each(|(key, text)| metadata.set_text(key, text));
    metadata.set_text(SIGN_MODE, "explicit");
    let widths = hadamard.signs.keys().map(|&width| Value::I32(width as i32));
    metadata.set_array(SIGN_WIDTHS, ValueType::I32, widths);
    let signs = hadamard.signs.values().flatten().map(|&sign| Value::I32(sign as i32));
    metadata.set_array(SIGNS, ValueType::I32, signs);

    let (looked_up, multiplied): (Vec<TensorId>, Vec<_>) =
        hadamard.matrices.union(&hadamard.in_drafts).partition(|id| id.slot == Slot::Embedding);
    metadata.set_texts(MULTIPLIED, multiplied.iter().map(TensorId::to_string));
    if !looked_up.is_empty() {
        metadata.set_texts(LOOKED_UP, looked_up.iter().map(TensorId::to_string));
    }
    let mut nets = architecture.layers.iter().filter_map(|layer| layer.delta_net());
    if nets.any(|net| net.output_order == HeadOrder::Grouped) {
        metadata.set(GROUPED, Value::Bool(true));
    }
}

/// Takes the matrices behind the first so many `layers` off the list.
pub(super) fn keep_layers(metadata: &mut Metadata, layers: usize) {
    if let Ok(Some(names)) = metadata.get::<Vec<&str>>(MULTIPLIED) {
        let is_kept = |name: &&str| TensorId::layer_of(name).is_none_or(|index| index < layers);
        let names: Vec<String> = names.into_iter().filter(is_kept).map(str::to_owned).collect();
        metadata.set_texts(MULTIPLIED, names);
    }
}

/// Lists the parts of each fused matrix in its place, since they are written apart.
pub(super) fn rename_fused(architecture: &Architecture, metadata: &mut Metadata) {
    if let Ok(Some(names)) = metadata.get(MULTIPLIED) {
        let names = fused::separate_names(architecture, names);
        metadata.set_texts(MULTIPLIED, names);
    }
}
