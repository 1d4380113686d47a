//! A synthetic model with what makes a published one slow to open: a byte-level BPE tokenizer.

use std::sync::Arc;

use tritpack_ternary::{Model, Result, SPLITS, Segmenter, TokenKind, Vocabulary};

use super::{Published, gguf, model};

/// Random weights in the shapes of a published model, or of its first `layers`, with a tokenizer.
pub fn as_published(published: Published, layers: Option<usize>) -> Result<Model> {
    let mut model = model(published)?;
    let architecture = model.architecture.as_mut().expect("a synthetic model is understood");
    architecture.layers.truncate(layers.unwrap_or(usize::MAX));
    architecture.settings.layers.truncate(architecture.layers.len());
    let kept = architecture.tensors();
    if let Some(hadamard) = &mut architecture.hadamard {
        hadamard.matrices.retain(|id| kept.contains(id));
    }
    let names: Vec<String> = kept.iter().map(ToString::to_string).collect();
    model.vocabulary = Ok(Arc::new(byte_pairs(architecture.settings.vocabulary)));
    model.tensors.retain(|tensor| names.contains(&tensor.name));
    Ok(model)
}

/// The bytes in GPT-2's alphabet, then each earlier token with a letter added, and an end token.
fn byte_pairs(count: usize) -> Vocabulary {
    let letters = 'a'..='z';
    let others = ('!'..='~').chain('\u{a1}'..='\u{ac}').chain('\u{ae}'..='\u{143}');
    let alphabet = letters.clone().chain(others.filter(|other| !letters.contains(other)));
    let mut tokens: Vec<String> = alphabet.map(String::from).collect();
    let mut merges = Vec::new();
    let pairs =
        (0..).flat_map(|earlier: usize| letters.clone().map(move |letter| (earlier, letter)));
    for (earlier, letter) in pairs.take(count - tokens.len() - 1) {
        merges.push(format!("{} {letter}", tokens[earlier]));
        tokens.push(format!("{}{letter}", tokens[earlier]));
    }
    let mut kinds = vec![TokenKind::Normal; tokens.len()];
    kinds.push(TokenKind::Control);
    tokens.push("<|endoftext|>".into());
    Vocabulary {
        tokens: tokens.iter().collect(),
        kinds,
        segmenter: Segmenter::BytePairs {
            split: &SPLITS[0],
            merges: merges.iter().collect(),
            ignore_merges: true,
            nfc: false,
        },
        bos: None,
        add_bos: false,
        stops: vec![count as u32 - 1],
        unknown: None,
        ..gguf::vocabulary(0)
    }
}
