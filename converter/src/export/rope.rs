//! A rope's scaling as `rope_scaling`.

use serde_json::{Value, json};
use tritpack_ternary::json::decimal;
use tritpack_ternary::{Hyperparameters, Model, Result, RopeScaling, Slot, TensorId};

use super::ExportForm;
use crate::graph::Llama3Ramp;

/// The setting for the rope of `model`, which is null if that is not scaled.
pub(super) fn scaling(model: &Model, form: ExportForm) -> Result<Value> {
    let tensors = model.tensors_by_id()?;
    let divisors = |slot| tensors[&TensorId::outer(slot)].values();
    let Hyperparameters { context, rope, .. } = model.architecture()?.settings;
    Ok(match (rope.scaling, rope.has_divisors) {
        (RopeScaling::None, false) => Value::Null,
        (RopeScaling::None, true) => {
            let divisors = divisors(Slot::RopeDivisors)?;
            // LongRoPE with one list and no change of magnitude can say any divisors.
            llama3(rope.base, &divisors)
                .unwrap_or_else(|| long(&divisors, &divisors, 1.0, context, context))
        }
        (_, true) => return Err(form.refusal("its rope is scaled in two ways at once")),
        (RopeScaling::Linear(factor), _) => {
            json!({ "rope_type": "linear", "factor": decimal(factor) })
        }
        (RopeScaling::Yarn { factor, original_context }, _) => json!({
            "rope_type": "yarn",
            "factor": decimal(factor),
            "original_max_position_embeddings": original_context,
        }),
        (RopeScaling::Long { .. }, _) if form == ExportForm::Mlx => {
            return Err(
                form.refusal("mlx-lm takes LongRoPE's long factors for a text of any length")
            );
        }
        (RopeScaling::Long { magnitude, original_context }, _) => {
            let short = divisors(Slot::ShortDivisors)?;
            long(&short, &divisors(Slot::LongDivisors)?, magnitude, original_context, context)
        }
    })
}

fn long(short: &[f32], long: &[f32], magnitude: f32, original: usize, context: usize) -> Value {
    let decimals = |values: &[f32]| values.iter().copied().map(decimal).collect::<Vec<_>>();
    json!({
        "rope_type": "longrope",
        "short_factor": decimals(short),
        "long_factor": decimals(long),
        "attention_factor": decimal(magnitude),
        "factor": context as f64 / original as f64,
        "original_max_position_embeddings": original,
    })
}

/// Llama 3's own settings, which more tools know, if they give just these divisors.
fn llama3(base: f32, divisors: &[f32]) -> Option<Value> {
    let factor = decimal(*divisors.last()?);
    let ramp = |original_context| Llama3Ramp { factor, low: 1.0, high: 4.0, original_context };
    let mut ramps = (0..=20).map(|power| ramp(1 << power));
    let ramp =
        ramps.find(|ramp| factor >= 1.0 && ramp.divisors(base, divisors.len()) == divisors)?;
    Some(json!({
        "rope_type": "llama3",
        "factor": ramp.factor,
        "low_freq_factor": ramp.low,
        "high_freq_factor": ramp.high,
        "original_max_position_embeddings": ramp.original_context,
    }))
}
