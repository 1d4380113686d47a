//! The sampling that a model comes with.

use tritpack_runtime::Sampling;
use tritpack_ternary::Model;

/// What the `general.sampling.*` keys of `model` ask for, which a checkpoint has from its
/// `generation_config.json`. It is nothing if there is no such key. Numbers out of range mean what
/// they do to llama.cpp.
pub(crate) fn of_model(model: &Model) -> Option<Sampling> {
    let keys = model.metadata.as_deref().unwrap_or(&model.card);
    let number = |name: &str| {
        let value = keys.value(&format!("general.sampling.{name}"))?;
        Some(value.as_number()? as f32).filter(|number| number.is_finite())
    };
    let settings = ["temp", "top_k", "top_p", "min_p", "penalty_repeat"].map(number);
    let [temperature, top_k, top_p, min_p, penalty] = settings;
    settings.iter().any(Option::is_some).then(|| Sampling {
        temperature: temperature.unwrap_or(1.0).max(0.0),
        top_k: top_k.unwrap_or(0.0) as usize,
        top_p: top_p.unwrap_or(1.0).clamp(f32::MIN_POSITIVE, 1.0),
        min_p: min_p.unwrap_or(0.0).clamp(0.0, 1.0),
        repetition_penalty: penalty.filter(|&penalty| penalty >= f32::MIN_POSITIVE).unwrap_or(1.0),
        ..Sampling::default()
    })
}
