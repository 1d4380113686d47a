//! SentencePiece's own BPE, written plainly, for the probe to compare with.
//!
//! It joins pieces by their scores and never derives merges. It takes quadratic time, which short
//! texts can afford.

use std::collections::HashMap;

use tritpack_ternary::{TokenKind, Vocabulary};

use super::words::SPACE;

/// `text` as a model with these settings spells it, or `None` if its character map is damaged.
pub(super) fn normalize(
    text: &str,
    character_map: &[u8],
    removes_extra_spaces: bool,
    space_prefix: bool,
) -> Option<String> {
    let mut mapped = String::new();
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let unchanged = (first.len_utf8(), &rest[..first.len_utf8()]);
        let (length, replacement) = longest_rule(character_map, rest)?.unwrap_or(unchanged);
        mapped += replacement;
        rest = rest.get(length..)?;
    }
    if removes_extra_spaces {
        mapped = mapped.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    }
    if space_prefix && !mapped.is_empty() {
        mapped.insert(0, ' ');
    }
    Some(mapped.replace(' ', SPACE))
}

/// The length of the longest start of `text` that `map` replaces, and its replacement.
///
/// A map is the size of a trie as a u32, the trie as a double array in the layout of darts-clone,
/// and then the replacements, each ended by a zero. The outer `None` means that it is damaged.
fn longest_rule<'a>(map: &'a [u8], text: &str) -> Option<Option<(usize, &'a str)>> {
    const HAS_LEAF: usize = 1 << 8;
    const IS_LEAF: usize = 1 << 31;
    if map.is_empty() {
        return Some(None);
    }
    let (size, rest) = map.split_first_chunk()?;
    let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
    let unit = |at: usize| Some(u32::from_le_bytes(*trie.as_chunks().0.get(at)?) as usize);
    let offset = |unit: usize| (unit >> 10) << ((unit & (1 << 9)) >> 6);

    let mut rule = None;
    let mut at = offset(unit(0)?);
    for (length, byte) in (1..).zip(text.bytes().map(usize::from)) {
        let node = unit(at ^ byte)?;
        if node & (IS_LEAF | 0xff) != byte {
            break;
        }
        at ^= byte ^ offset(node);
        if node & HAS_LEAF != 0 {
            let replacement = replacements.get(unit(at)? & !IS_LEAF..)?;
            let replacement = std::ffi::CStr::from_bytes_until_nul(replacement).ok()?;
            rule = Some((length, replacement.to_str().ok()?));
        }
    }
    Some(rule)
}

/// The pieces of a model.
pub(super) struct Pieces<'a> {
    /// The id and the score of each piece of text.
    scored: HashMap<&'a str, (u32, f32)>,
    bytes: HashMap<&'a str, u32>,
    unknown: Option<u32>,
}

impl<'a> Pieces<'a> {
    /// Takes the byte pieces, and the pieces of text that `keep` accepts.
    pub(super) fn new(
        vocabulary: &'a Vocabulary,
        scores: &[f32],
        keep: impl Fn(&str) -> bool,
    ) -> Self {
        let mut scored = HashMap::new();
        let mut bytes = HashMap::new();
        for (id, (text, &kind)) in (0..).zip(vocabulary.tokens.iter().zip(&vocabulary.kinds)) {
            if kind == TokenKind::Byte {
                bytes.insert(text.as_str(), id);
            } else if kind.is_merged() && keep(text) {
                scored.insert(text.as_str(), (id, scores[id as usize]));
            }
        }
        Self { scored, bytes, unknown: vocabulary.unknown }
    }

    /// The ids of a normalized text.
    pub(super) fn encode(&self, text: &str) -> Vec<u32> {
        let mut edges: Vec<usize> = text.char_indices().map(|(at, _)| at).collect();
        edges.push(text.len());
        while let Some(edge) = self.best_join(text, &edges) {
            edges.remove(edge);
        }
        let mut ids = Vec::new();
        for piece in edges.windows(2).map(|ends| &text[ends[0]..ends[1]]) {
            let byte = |byte| self.bytes.get(format!("<0x{byte:02X}>").as_str()).copied();
            if let Some(&(id, _)) = self.scored.get(piece) {
                ids.push(id);
            } else if let Some(bytes) = piece.bytes().map(byte).collect::<Option<Vec<_>>>() {
                ids.extend(bytes);
            } else if ids.last() != self.unknown.as_ref() {
                ids.extend(self.unknown);
            }
        }
        ids
    }

    /// The place in `edges` whose removal gives the best piece. Of equals, the leftmost wins.
    fn best_join(&self, text: &str, edges: &[usize]) -> Option<usize> {
        let joins = (1..).zip(edges.windows(3)).filter_map(|(edge, ends)| {
            self.scored.get(&text[ends[0]..ends[2]]).map(|&(_, score)| (edge, score))
        });
        joins.reduce(|best, join| if join.1 > best.1 { join } else { best }).map(|(edge, _)| edge)
    }
}
