//! `tokenizer.model`: a SentencePiece model.

use std::path::Path;

use sentencepiece_model::{ModelType, SentencePieceModel};
use tritpack_ternary::{Error, InputFile, ReadAt, Result, Segmenter, TokenKind, Warning, limits};

use super::table::Table;
use super::{Core, UNSUPPORTED};
use crate::json::Node;

/// The score that llama.cpp's converter gives to tokens that the model does not have.
pub(super) const ADDED_SCORE: f32 = -1000.0;

pub(super) fn read(
    path: &Path,
    settings: Node,
    rows: Option<usize>,
    warnings: &mut Vec<Warning>,
) -> Result<Core> {
    let model = parse(&InputFile::open(path)?).map_err(|e| e.in_file(path))?;
    let trainer = model.trainer().cloned().unwrap_or_default();
    let normalizer = model.normalizer().cloned().unwrap_or_default();
    if trainer.model_type() != ModelType::Bpe {
        let message = format!("it is a {:?} model, not BPE", trainer.model_type());
        return Err(Error::unsupported(UNSUPPORTED, message).in_file(path));
    }
    if !normalizer.precompiled_charsmap().is_empty() || normalizer.remove_extra_whitespaces() {
        let message = "`tokenizer.model` normalizes text first, which GGUF engines and \
                       transformers' Llama tokenizer do not";
        warnings.push(Warning::new("tokenizer_approximated", message));
    }
    let mut table = Table::new(rows);
    for (id, piece) in model.pieces().iter().enumerate() {
        let kind = TokenKind::from_id(piece.r#type() as u32).unwrap_or(TokenKind::Normal);
        table.set(id, piece.piece(), kind)?;
    }
    let scores = model.pieces().iter().map(|piece| piece.score()).collect();
    let [space_prefix, prefix_after_added] = prefixes(settings, normalizer.add_dummy_prefix())?;
    let defaults = [trainer.bos_id(), trainer.eos_id(), trainer.unk_id()];
    Ok(Core {
        table,
        segmenter: Segmenter::Pieces { scores, space_prefix, prefix_after_added },
        wrapping: None,
        defaults: defaults.map(|id| id.try_into().ok()),
    })
}

fn parse(file: &InputFile) -> Result<SentencePieceModel> {
    // An empty piece takes two bytes here and forty in memory, hence the smaller of the limits.
    let mut bytes = vec![0; limits::SETTINGS_BYTES.check(file.size())?];
    file.read_at(0, &mut bytes)?;
    let model = SentencePieceModel::from_slice(bytes).map_err(|cause| {
        Error::damaged("invalid_tokenizer", format!("not a SentencePiece model: {cause}"))
    })?;
    if !model.pieces().iter().all(|piece| piece.score().is_finite()) {
        return Err(Error::damaged("invalid_tokenizer", "a score is NaN or infinite"));
    }
    Ok(model)
}

/// Whether transformers' Llama tokenizer puts a space before the text, and after added tokens.
pub(super) fn prefixes(settings: Node, default: bool) -> Result<[bool; 2]> {
    let prefix = settings.at("add_prefix_space").get_or(default)?;
    Ok([prefix, prefix && settings.at("legacy").get_or(false)?])
}

/// Whether `token` is of the form `<0x0A>`.
pub(super) fn is_byte(token: &str) -> bool {
    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|d| d.len() == 2 && d.bytes().all(|digit| digit.is_ascii_hexdigit()))
}
