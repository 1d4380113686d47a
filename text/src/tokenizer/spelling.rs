//! The bytes of tokens, and the characters that those make.

use encoding_rs::{Decoder, UTF_8};
use tritpack_ternary::{Segmenter, TokenKind, Vocabulary};

use super::words::SPACE;

/// The bytes of the token with this `id`, if there is one.
pub(super) fn of(vocabulary: &Vocabulary, id: usize) -> Option<Vec<u8>> {
    let text = vocabulary.tokens.get(id)?;
    let bytes = match (&vocabulary.segmenter, vocabulary.kinds[id]) {
        (_, TokenKind::Control | TokenKind::Unknown) => None,
        (Segmenter::BytePairs { .. }, TokenKind::UserDefined) => None,
        (Segmenter::BytePairs { .. }, _) => text.chars().map(byte_of).collect(),
        (Segmenter::Pieces { .. }, TokenKind::Byte) => numbered_byte(text).map(|byte| vec![byte]),
        (Segmenter::Pieces { .. }, _) => Some(text.replace(SPACE, " ").into_bytes()),
    };
    Some(bytes.unwrap_or_else(|| text.as_bytes().to_vec()))
}

/// What the token with this `id` adds to a text: its spelling, unless it is a control token.
pub(crate) fn said(vocabulary: &Vocabulary, id: u32) -> Vec<u8> {
    match vocabulary.kinds.get(id as usize) {
        Some(TokenKind::Control | TokenKind::Unknown) => Vec::new(),
        _ => of(vocabulary, id as usize).unwrap_or_default(),
    }
}

/// Joins the bytes of tokens, which may end inside a character. Invalid ones become U+FFFD.
pub struct Characters(Decoder);

impl Default for Characters {
    fn default() -> Self {
        Self(UTF_8.new_decoder_without_bom_handling())
    }
}

impl Characters {
    /// The text that `bytes` complete. Nothing may follow the last.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> String {
        let most = self.0.max_utf8_buffer_length(bytes.len());
        let mut text = String::with_capacity(most.expect("a token is not that long"));
        // With that room it reads all the bytes.
        let _ = self.0.decode_to_string(bytes, &mut text, is_last);
        text
    }
}

/// Reads SentencePiece's `<0xNN>`.
fn numbered_byte(text: &str) -> Option<u8> {
    u8::from_str_radix(text.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// The byte that GPT-2's alphabet writes as `character`.
///
/// A printable byte is the character of the same number. The others are numbered on from U+0100.
fn byte_of(character: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(character as usize - 0x100),
    }
}
