//! SentencePiece's own BPE, written plainly, for the probe to compare with.
//!
//! It joins pieces by their scores and never derives merges. It takes quadratic time, which short
//! texts can afford.

use std::collections::HashMap;

use tritpack_ternary::{TokenKind, Vocabulary};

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
                bytes.insert(text, id);
            } else if kind.is_merged() && keep(text) {
                scored.insert(text, (id, scores[id as usize]));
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
