//! bitnet.cpp's ARM build writes I2_S in another order than its x86 build, under the same id.
//!
//! We read the x86 order. Nothing in a file says which it has, but a model that is read in the
//! wrong one predicts at chance.

use tritpack_runtime::{Ranks, Surprise};
use tritpack_ternary::views::{self, Shuffle};
use tritpack_ternary::{Code, Error, Model, Progress, Result, Tensor};
use tritpack_text::Tokenizer;

use crate::checks::logits::is_near_chance;
use crate::{reference, text};

/// Enough to tell a working model from chance.
const TOKENS: usize = 24;

/// Refuses another program's I2_S file if it works only in the ARM order.
pub fn check_weight_order(model: &Model, progress: &Progress) -> Result<()> {
    let is_in_doubt = model.warnings.iter().any(|own| own.id() == Code::AssumedWeightOrder);
    if !is_in_doubt || model.check_runnable().is_err() {
        return Ok(());
    }
    let settings = &model.architecture()?.settings;
    let mut tokens = text::tokenize(None, &Tokenizer::new(model)?, settings.context)?.remove(0);
    tokens.truncate(TOKENS);
    let works = |model: &Model| -> Result<bool> {
        let ranks = Ranks::default();
        progress.begin("checking the order of I2_S", reference::weights_read(model, &ranks));
        let logits = reference::logits(model, &tokens, &ranks, progress)?;
        let mut surprise = Surprise::default();
        logits.iter().zip(&tokens[1..]).for_each(|(logits, &next)| surprise.add(logits, next));
        Ok(surprise.perplexity().is_some_and(|own| !is_near_chance(own, settings.vocabulary)))
    };
    let tensors = model.tensors.iter().map(in_arm_order).collect();
    if works(model)? || !works(&Model { tensors, ..model.clone() })? {
        return Ok(());
    }
    let message = "its I2_S tensors are in the order of bitnet.cpp's ARM build, and only the x86 \
                   build's is read";
    let hint = "convert the model's checkpoint, or a file that the x86 build wrote";
    Err(Error::refused(Code::UnsupportedType, message, hint))
}

/// A byte's four weights lie 32 apart in the x86 order, and 16 apart in the ARM order.
fn in_arm_order(tensor: &Tensor) -> Tensor {
    let columns = tensor.shape.columns();
    if tensor.stored_as != "I2_S" || !columns.is_multiple_of(128) {
        return tensor.clone();
    }
    let source = |piece: usize| piece - piece % 8 + piece % 4 * 2 + piece % 8 / 4;
    let sources = (0..columns / 16).map(source).collect();
    views::shuffle_columns(tensor, Shuffle { start: 0, size: 16, sources })
}
