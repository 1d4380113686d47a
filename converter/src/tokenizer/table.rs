//! The tokens by id, gathered from files that each know some of them.

use std::collections::{BTreeSet, HashMap};

use tritpack_ternary::{Error, Result, TokenKind, Warning, limits};

use super::UNSUPPORTED;
use crate::json::Node;

/// A token that is found in the text before the text is cut into words.
pub(super) struct Added<'a> {
    pub(super) id: usize,
    pub(super) text: &'a str,
    pub(super) special: bool,
    /// Whether it swallows the white space on its left, and on its right.
    pub(super) strips: [bool; 2],
}

impl<'a> Added<'a> {
    pub(super) fn read(id: usize, token: Node<'a>) -> Result<Self> {
        let flag = |key| token.at(key).get_or(false);
        if flag("single_word")? {
            return Err(token.unsupported(UNSUPPORTED));
        }
        let (text, special) = (token.at("content").require()?, flag("special")?);
        Ok(Self { id, text, special, strips: [flag("lstrip")?, flag("rstrip")?] })
    }
}

pub(super) struct Table {
    /// The rows of the embedding, if they are known.
    rows: Option<usize>,
    tokens: Vec<Option<(String, TokenKind)>>,
    strips: [BTreeSet<u32>; 2],
    /// The ids of added tokens that have no row.
    surplus: BTreeSet<usize>,
}

impl Table {
    pub(super) fn new(rows: Option<usize>) -> Self {
        Self { rows, tokens: Vec::new(), strips: Default::default(), surplus: BTreeSet::new() }
    }

    fn place(&mut self, id: usize) -> Result<&mut Option<(String, TokenKind)>> {
        let count = limits::TOKENS.check((id as u64).saturating_add(1))?;
        if self.tokens.len() < count {
            self.tokens.resize(count, None);
        }
        Ok(&mut self.tokens[id])
    }

    /// Enters a token of the tokenizer's model.
    pub(super) fn set(&mut self, id: usize, text: &str, kind: TokenKind) -> Result<()> {
        if let Some(rows) = self.rows.filter(|&rows| id >= rows) {
            let message =
                format!("the tokenizer has a token {id}, but the embedding has {rows} rows");
            let hint = "use the tokenizer that was saved with these weights";
            return Err(Error::refused("inconsistent", message, hint));
        }
        match self.place(id)?.replace((text.to_owned(), kind)) {
            Some((other, _)) => Err(shared_id(id, text, &other)),
            None => Ok(()),
        }
    }

    /// Enters an added token, which other files may have named already.
    pub(super) fn add(&mut self, token: &Added) -> Result<()> {
        let &Added { id, text, special, strips } = token;
        if self.rows.is_some_and(|rows| id >= rows) {
            self.surplus.insert(id);
            return Ok(());
        }
        let (known, kind) = self.place(id)?.get_or_insert_with(|| (text.into(), TokenKind::Normal));
        if known != text {
            return Err(shared_id(id, text, known));
        }
        // Engines take this shape for a control token, whatever the file says.
        if special || (text.starts_with("<|") && text.ends_with("|>")) {
            *kind = TokenKind::Control;
        } else if *kind == TokenKind::Normal {
            *kind = TokenKind::UserDefined;
        }
        for (ids, strips) in self.strips.iter_mut().zip(strips) {
            ids.extend(strips.then_some(id as u32));
        }
        Ok(())
    }

    /// Makes control tokens of those that settings name, and returns their ids.
    pub(super) fn mark_special<'a>(
        &mut self,
        names: impl Iterator<Item = Node<'a>>,
    ) -> Vec<Option<u32>> {
        let texts: Vec<_> = names.map(|name| name.at("content").or(name).value.as_str()).collect();
        let mut ids: HashMap<&str, Option<u32>> =
            texts.iter().flatten().map(|&t| (t, None)).collect();
        for (id, token) in (0..).zip(&mut self.tokens) {
            if let Some((text, kind)) = token
                && let Some(found) = ids.get_mut(text.as_str())
            {
                (*found, *kind) = (Some(id), TokenKind::Control);
            }
        }
        texts.into_iter().map(|text| ids[text?]).collect()
    }

    /// The tokens, their kinds and those that strip, with a stand-in for each row that has none.
    pub(super) fn finish(
        mut self,
        warnings: &mut Vec<Warning>,
    ) -> (Vec<String>, Vec<TokenKind>, [Vec<u32>; 2]) {
        if let Some(first) = self.surplus.first() {
            let message = format!(
                "the added tokens from id {first} on have no row in the embedding, and are left out"
            );
            warnings.push(Warning::new("tokens_without_rows", message));
        }
        self.tokens.resize(self.rows.unwrap_or(self.tokens.len()), None);
        let padding = |id| (format!("[PAD{id}]"), TokenKind::Padding);
        let tokens = self.tokens.into_iter().enumerate();
        let (tokens, kinds) =
            tokens.map(|(id, token)| token.unwrap_or_else(|| padding(id))).unzip();
        (tokens, kinds, self.strips.map(Vec::from_iter))
    }
}

fn shared_id(id: usize, one: &str, other: &str) -> Error {
    Error::damaged("invalid_tokenizer", format!("both {one:?} and {other:?} are token {id}"))
}
