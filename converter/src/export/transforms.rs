//! What a model does to its matrices' inputs. Each framework has one of the two transforms.

use serde_json::{Value, json};
use tritpack_ternary::json::decimal;
use tritpack_ternary::{Architecture, Hadamard, Result, Shape, Slot, Tensor};

use super::ExportForm;
use super::storage::{Storage, StoredTensors};
use crate::graph::PACK_TYPE;

/// The only size of group, and the sizes of block, that mlx-lm takes with a rotation.
const ROTATED_GROUP: usize = 128;
const ROTATED_BLOCKS: std::ops::RangeInclusive<usize> = 512..=8192;

/// Refuses a transform that the framework lacks, before any weight is read.
pub(super) fn check(architecture: &Architecture, form: ExportForm) -> Result<()> {
    if architecture.input_norms.is_some() && form != ExportForm::Packed {
        let reason = "only transformers' BitNet layers have the norms of `use_rms_norm`";
        return Err(form.refusal(reason));
    }
    let Some(hadamard) = &architecture.hadamard else { return Ok(()) };
    if form != ExportForm::Mlx {
        return Err(form.refusal("transformers has no Hadamard rotation"));
    }
    let has_pack = architecture.family.classes.iter().any(|class| class.model_type == PACK_TYPE);
    if !has_pack || !ROTATED_BLOCKS.contains(&hadamard.block) {
        let reason = "mlx-lm has a Hadamard rotation only for Qwen3.5, in blocks of 512 to 8192";
        return Err(form.refusal(reason));
    }
    Ok(())
}

/// Declares the transforms that [`check`] has passed.
pub(super) fn add(
    architecture: &Architecture,
    config: &mut Value,
    layout: &mut StoredTensors,
) -> Result<()> {
    if let Some(norms) = &architecture.input_norms {
        config["quantization_config"]["use_rms_norm"] = json!(true);
        config["quantization_config"]["rms_norm_eps"] = json!(decimal(norms.epsilon));
    }
    architecture.hadamard.as_ref().map_or(Ok(()), |hadamard| add_rotation(hadamard, config, layout))
}

/// Makes the checkpoint one of Bonsai 2's MLX packs.
fn add_rotation(hadamard: &Hadamard, config: &mut Value, layout: &mut StoredTensors) -> Result<()> {
    let mut modules = Vec::new();
    for id in &hadamard.matrices {
        let name = id.stacked_name().unwrap_or_default();
        let stored = layout.tensors.iter().find(|(tensor, _)| tensor.name == name);
        let Some((matrix, Storage::Mlx(ROTATED_GROUP))) = stored else {
            let reason = "mlx-lm rotates only ternary matrices with a scale for each 128 weights";
            let refusal = ExportForm::Mlx.refusal(reason);
            return Err(refusal.in_tensor(&name));
        };
        let path = name.trim_end_matches(".weight");
        let signs = &hadamard.signs[&matrix.shape.columns()];
        let signs = Tensor::from_values(format!("{path}.signs"), Shape::of(&[signs.len()])?, signs);
        layout.tensors.push((signs, Storage::Floats));
        modules.push(json!({
            "path": path,
            "block": hadamard.block,
            "embedding": id.slot == Slot::Embedding,
            "dtype": "float16",
        }));
    }
    let decoder = config.take();
    *config = json!({
        "model_type": PACK_TYPE,
        "schema_version": 2,
        "tensor_namespace": "mlx-vlm-qwen3_5",
        "modules": modules,
        "quantization": decoder["quantization"],
        "text_config": decoder,
    });
    Ok(())
}
