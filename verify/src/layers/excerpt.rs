//! The first layer of each kind as a model of its own, which is cheap to run on long texts.
//!
//! Layers with equal specs run the same code, so what depends on the position or on the size of a
//! pass shows in the first of them. Distant positions are reached by skipping those between, whose
//! keys and values stay zero. A token there costs one reading of the KV cache.

use std::collections::BTreeSet;
use std::f32::consts::TAU;

use tritpack_runtime::Ranks;
use tritpack_ternary::{
    Attention, Model, Progress, Result, RopeScaling, Slot, Tensor, TensorId, views,
};

use super::plan::Plan;
use super::{Agreement, Trace, Traced};
use crate::reference::{self, Frequencies};

/// The rows that are kept of the embedding and the head.
const VOCABULARY: usize = 512;
/// The end of the context is visited too, or this position in a longer one.
const USUAL_REACH: usize = 8192;
/// No boundary beyond this is crossed. One layer's cache takes 2 GiB here, with 8 heads of 128.
const FARTHEST: usize = 1 << 19;

/// A model cut down to the first layer of each kind, and to a few tokens.
pub struct Excerpt {
    /// In a GGUF's order. Its context is as long as the check needs.
    pub model: Model,
    /// The number that each of its layers has in the whole model.
    pub layers: Vec<usize>,
    plans: Vec<Plan>,
}

impl Excerpt {
    /// The excerpt of `whole`. It shares that model's weights, and reads none.
    pub fn of(whole: &Model) -> Result<Self> {
        let whole = whole.in_gguf_order();
        let specs = &whole.architecture()?.layers;
        let is_first = |&layer: &usize| !specs[..layer].contains(&specs[layer]);
        let layers: Vec<usize> = (0..specs.len()).filter(is_first).collect();

        let mut plans = vec![Plan::long(), Plan::restarted()];
        let boundaries = boundaries(&whole, Plan::long().length())?;
        if !boundaries.is_empty() {
            plans.push(Plan::across(&boundaries));
        }
        let context = plans.iter().map(Plan::length).fold(0, usize::max);
        Ok(Self { model: cut(&whole, &layers, context)?, layers, plans })
    }

    /// Checks an engine that has loaded [`Self::model`].
    pub fn check(
        &self,
        runner: &mut impl Traced,
        ranks: &Ranks,
        progress: &Progress,
    ) -> Result<Agreement> {
        // A prime, so that no token comes again at a distance that a fault is likely to have.
        const PERIOD: usize = 509;
        let vocabulary = self.model.architecture()?.settings.vocabulary;
        let tokens: Vec<u32> = (0..PERIOD).map(|place| (place * 37 % vocabulary) as u32).collect();
        let weights = reference::weights_read(&self.model, ranks);
        progress.begin("checking long texts", self.plans.len() as u64 * weights);
        let mut agreement = Agreement::default();
        for plan in &self.plans {
            let trace = Trace::by_plan(runner, plan.clone(), &tokens)?;
            agreement.merge(trace.check_as(&self.model, &self.layers, ranks, progress)?);
        }
        Ok(agreement)
    }
}

/// The model that has only these `layers` of `whole`.
fn cut(whole: &Model, layers: &[usize], context: usize) -> Result<Model> {
    let mut architecture = whole.architecture()?.clone();
    architecture.layers = layers.iter().map(|&layer| architecture.layers[layer].clone()).collect();
    architecture.draft_layers = 0;
    architecture.settings.context = context;
    architecture.settings.vocabulary = architecture.settings.vocabulary.min(VOCABULARY);
    let renumbered = |id: &TensorId| match id.layer {
        Some(layer) => Some(id.slot.in_layer(layers.iter().position(|&kept| kept == layer)?)),
        None => Some(*id),
    };
    let rotated = architecture.hadamard.iter_mut().map(|own| &mut own.matrices);
    let normed = architecture.input_norms.iter_mut().map(|own| &mut own.matrices);
    for matrices in rotated.chain(normed) {
        *matrices = matrices.iter().filter_map(renumbered).collect();
    }

    let all = whole.tensors_by_id()?;
    let tensor = |id: TensorId| {
        let tensor = all[&TensorId { layer: id.layer.map(|layer| layers[layer]), ..id }];
        match id.slot {
            Slot::Embedding | Slot::Head => {
                views::slice(tensor, id.to_string(), 0..architecture.settings.vocabulary)
            }
            _ => Ok(Tensor { name: id.to_string(), ..tensor.clone() }),
        }
    };
    let tensors = architecture.tensors().into_iter().map(tensor).collect::<Result<_>>()?;
    Ok(Model { tensors, architecture: Ok(architecture), ..whole.clone() })
}

/// The positions from about `reached` on at which `model` starts to compute in another way.
fn boundaries(model: &Model, reached: usize) -> Result<Vec<usize>> {
    // A window that the gapless text barely passes drops too few of its tokens to be sure of.
    const MARGIN: usize = 16;
    let architecture = model.architecture()?;
    let context = architecture.settings.context;
    let mut all = BTreeSet::new();
    for attention in architecture.attentions() {
        all.extend(attention.window);
        all.extend(original_length(model, attention)?);
        all.insert(context.min(USUAL_REACH).saturating_sub(MARGIN));
    }
    all.retain(|&boundary| boundary > reached - MARGIN && boundary < context.min(FARTHEST));
    Ok(all.into_iter().collect())
}

/// The length that rope was first trained on, if it has been stretched since.
fn original_length(model: &Model, attention: &Attention) -> Result<Option<usize>> {
    Ok(match attention.rope.scaling {
        RopeScaling::Yarn { original_context, .. } | RopeScaling::Long { original_context, .. } => {
            Some(original_context)
        }
        RopeScaling::Linear(factor) => {
            Some((model.architecture()?.settings.context as f32 / factor) as usize)
        }
        // A GGUF has only the divisors of Llama 3's rope. They reach their full size at the first
        // wavelength that is longer than the original length.
        RopeScaling::None if attention.rope.has_divisors => {
            let divisors = model.tensors_by_id()?[&TensorId::outer(Slot::RopeDivisors)].values()?;
            let full = divisors.iter().position(|divisor| Some(divisor) == divisors.last());
            let frequencies = Frequencies::of(model, attention, 1)?.frequencies;
            full.and_then(|pair| Some((TAU / (frequencies.get(pair)? * divisors[pair])) as usize))
        }
        RopeScaling::None => None,
    })
}
