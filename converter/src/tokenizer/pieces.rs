//! `tokenizer.model`: a SentencePiece model.

use std::ops::RangeInclusive;
use std::path::Path;

use prost::encoding::{DecodeContext, decode_key, decode_varint, skip_field};
use sentencepiece_model::{ModelType, SentencePieceModel};
use tritpack_ternary::{
    Code, Error, InputFile, Original, ReadAt, Result, Segmenter, TokenKind, Warning, limits,
};

use super::class::TokenizerClass;
use super::table::Table;
use super::{Core, Setup, UNSUPPORTED, Wrapping};
use crate::json::Node;

/// The score that llama.cpp's converter gives to tokens that the model does not have.
pub(crate) const ADDED_SCORE: f32 = -1000.0;

/// The specs of `sentencepiece_model.proto`: each one's number in the model, its name, and the
/// numbers of its fields. Those that [`read`] does not look at only steer training.
const SPECS: [(u32, &str, &[RangeInclusive<u32>]); 3] = [
    (2, "trainer_spec", &[1..=7, 10..=26, 30..=36, 40..=54]),
    (3, "normalizer_spec", &[1..=6]),
    (5, "denormalizer_spec", &[1..=6]),
];
/// The model's other fields: its pieces, and samples to test it with.
const PLAIN_FIELDS: [u32; 2] = [1, 4];

pub(super) fn read(path: &Path, setup: Setup, warnings: &mut Vec<Warning>) -> Result<Core> {
    let Setup { settings, class, rows } = setup;
    let is_llama = matches!(class, TokenizerClass::Llama);
    let model = parse(&InputFile::open(path)?, warnings).map_err(|e| e.in_file(path))?;
    let trainer = model.trainer().cloned().unwrap_or_default();
    let normalizer = model.normalizer().cloned().unwrap_or_default();
    let refusals = [
        (
            trainer.model_type() != ModelType::Bpe,
            format!("it is a {:?} model, not BPE", trainer.model_type()),
        ),
        (trainer.treat_whitespace_as_suffix(), "it sets `treat_whitespace_as_suffix`".into()),
        (!normalizer.escape_whitespaces(), "it turns `escape_whitespaces` off".into()),
    ];
    if let Some((_, message)) = refusals.into_iter().find(|(applies, _)| *applies) {
        return Err(Error::unsupported(UNSUPPORTED, message).in_file(path));
    }
    if !normalizer.precompiled_charsmap().is_empty() || normalizer.remove_extra_whitespaces() {
        let cause = "`tokenizer.model` normalizes text (`precompiled_charsmap` or \
                     `remove_extra_whitespaces`)";
        if !is_llama {
            let message = format!("{cause}, which GGUF cannot express");
            let hint = "to go without that, set `tokenizer_class` in `tokenizer_config.json` to \
                        `LlamaTokenizer` for a Llama, or else turn it off in `tokenizer.model`";
            return Err(Error::refused(UNSUPPORTED, message, hint));
        }
        let message = format!("{cause}, which is left out as transformers' `LlamaTokenizer` does");
        warnings.push(Warning::new(Code::SettingIgnored, message));
    }
    if model.denormalizer().is_some_and(|spec| !spec.precompiled_charsmap().is_empty()) {
        let message = "`denormalizer_spec` in `tokenizer.model` rewrites decoded text, which GGUF \
                       cannot express";
        warnings.push(Warning::new(Code::SettingIgnored, message));
    }
    if let TokenizerClass::ByteLevel(_) = class {
        warnings.push(class.passed_over());
    }
    let mut table = Table::new(rows);
    for (id, piece) in model.pieces().iter().enumerate() {
        let kind = TokenKind::from_id(piece.r#type() as u32).unwrap_or(TokenKind::Normal);
        table.set(id, piece.piece(), kind)?;
    }
    let scores = model.pieces().iter().map(|piece| piece.score()).collect();
    let has_prefix = normalizer.add_dummy_prefix();
    let [space_prefix, prefix_after_added] = match is_llama {
        true => llama_prefixes(settings, has_prefix, warnings)?,
        false => [has_prefix, has_prefix && settings.at("legacy").get_or(true)?],
    };
    let [bos, eos, unknown] =
        [trainer.bos_id(), trainer.eos_id(), trainer.unk_id()].map(|id| id.try_into().ok());
    let default_ids = [bos, eos, unknown, None];
    let default_roles = match is_llama {
        true => class.roles(),
        false => default_ids.map(|id| table.text(id? as usize)),
    };
    let default_roles = default_roles.map(|text| text.map(String::from));
    Ok(Core {
        table,
        segmenter: Segmenter::Pieces {
            scores,
            space_prefix,
            prefix_after_added,
            prefix_before_space: true,
        },
        original: Original::SentencePiece {
            character_map: normalizer.precompiled_charsmap().to_vec(),
            removes_extra_spaces: normalizer.remove_extra_whitespaces(),
        },
        wrapping: Wrapping::Expected,
        default_ids,
        default_roles,
    })
}

fn parse(file: &InputFile, warnings: &mut Vec<Warning>) -> Result<SentencePieceModel> {
    // An empty piece takes two bytes here and forty in memory, hence the smaller of the limits.
    let mut bytes = vec![0; limits::SETTINGS_BYTES.check(file.size())?];
    file.read_at(0, &mut bytes)?;
    let model = SentencePieceModel::from_slice(&bytes).map_err(|cause| {
        Error::damaged(Code::InvalidTokenizer, format!("not a SentencePiece model: {cause}"))
    })?;
    if !model.pieces().iter().all(|piece| piece.score().is_finite()) {
        return Err(Error::damaged(Code::InvalidTokenizer, "a score is NaN or infinite"));
    }
    let unknown = unknown_fields(&bytes);
    let unknown: Vec<&str> = unknown.iter().map(String::as_str).collect();
    warnings.extend(Warning::unknown_settings(&unknown, "`tokenizer.model`"));
    Ok(model)
}

/// The fields that the parser passed over. They have only numbers in the file.
fn unknown_fields(model: &[u8]) -> Vec<String> {
    let mut unknown = std::collections::BTreeSet::new();
    for (number, mut value) in fields(model) {
        match SPECS.iter().find(|(spec, ..)| *spec == number) {
            Some((_, name, known)) if decode_varint(&mut value).is_ok() => {
                let numbers = fields(value).map(|(number, _)| number);
                let new = numbers.filter(|number| !known.iter().any(|run| run.contains(number)));
                unknown.extend(new.map(|number| format!("{name} field {number}")));
            }
            _ if PLAIN_FIELDS.contains(&number) => {}
            _ => unknown.extend([format!("field {number}")]),
        }
    }
    unknown.into_iter().collect()
}

/// The number and the encoded value of each field of a protobuf message.
fn fields(mut message: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    std::iter::from_fn(move || {
        let (number, wire_type) = message.first().and_then(|_| decode_key(&mut message).ok())?;
        let value = message;
        skip_field(wire_type, number, &mut message, DecodeContext::default()).ok()?;
        Some((number, &value[..value.len() - message.len()]))
    })
}

/// Whether transformers' Llama tokenizer puts a space before the text, and after added tokens.
/// It does not ask whether the tokenizer's file does, which is `in_file`.
pub(super) fn llama_prefixes(
    settings: Node,
    in_file: bool,
    warnings: &mut Vec<Warning>,
) -> Result<[bool; 2]> {
    let stated = settings.at("add_prefix_space").get()?;
    if stated.is_none() && !in_file {
        let message = "transformers' `LlamaTokenizer` puts a space before a text although the \
                       tokenizer's file does not, and so does the GGUF; `add_prefix_space` in \
                       `tokenizer_config.json` turns that off";
        warnings.push(Warning::new(Code::SettingIgnored, message));
    }
    let prefix = stated.unwrap_or(true);
    Ok([prefix, prefix && settings.at("legacy").get_or(false)?])
}

/// Whether `token` is of the form `<0x0A>`.
pub(super) fn is_byte(token: &str) -> bool {
    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|d| d.len() == 2 && d.bytes().all(|digit| digit.is_ascii_hexdigit()))
}
