//! The keys that count a GGUF's layers for drafts (MTP) among its blocks.

use std::sync::Arc;

use tritpack_ternary::graph_keys::names::*;
use tritpack_ternary::graph_keys::{KeyReader, KeyWriter};
use tritpack_ternary::{Architecture, Metadata, Model, Value};

use super::hadamard;

/// Adds the draft layers of `architecture` to keys that describe its decoder.
pub(super) fn count(architecture: &Architecture, keys: &mut KeyWriter) {
    let Architecture { layers, draft_layers, .. } = architecture;
    if *draft_layers > 0 {
        let blocks = (0..).map_while(|index| architecture.block(index));
        keys.list(RECURRENT_LAYERS, blocks.map(|block| Value::Bool(block.delta_net().is_some())));
        keys.count(LAYERS, layers.len() + draft_layers);
        keys.count(DRAFT_LAYERS, *draft_layers);
    }
}

/// Has the keys of the graph `name` describe only its first so many `layers`.
pub(super) fn uncount(metadata: &mut Metadata, name: &str, layers: usize) {
    let (stored, prefix) = (metadata.clone(), format!("{name}."));
    let keys = KeyReader::new(&stored, &prefix);
    metadata.retain(|key| key != keys.full(DRAFT_LAYERS));
    let mut writer = KeyWriter::new(metadata, name);
    writer.count(LAYERS, layers);
    for key in [HEADS, KV_HEADS, HIDDEN, RECURRENT_LAYERS] {
        if let Some(Value::Array(_, list)) = stored.value(&keys.full(key)) {
            writer.list(key, list.iter().take(layers).cloned());
        }
    }
    hadamard::keep_layers(metadata, layers);
}

/// Takes the layers for drafts out of `model`. Its logits stay as they are.
pub(crate) fn leave_out_drafts(model: &mut Model) {
    let architecture = model.architecture.as_mut().ok();
    let Some(architecture) = architecture.filter(|own| own.draft_layers > 0) else { return };
    model.tensors.retain(|tensor| !architecture.is_for_drafts(&tensor.name));
    architecture.draft_layers = 0;
    architecture.hadamard.iter_mut().for_each(|hadamard| hadamard.in_drafts.clear());
    if let Some(metadata) = &mut model.metadata {
        uncount(Arc::make_mut(metadata), architecture.family.name, architecture.layers.len());
    }
}
