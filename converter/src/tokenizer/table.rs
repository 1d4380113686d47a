//! The tokens by id, gathered from files that each know some of them.

use std::collections::{BTreeMap, HashMap};

use tritpack_ternary::{Code, Error, Result, TokenKind, Warning, limits};

use super::keys;
use crate::json::Node;

/// A token that is found in the text before the text is cut into words.
pub(super) struct Added<'a> {
    pub(super) id: usize,
    pub(super) text: &'a str,
    special: bool,
    /// `None` where a file gives only its text.
    matching: Option<Matching>,
}

/// How an added token is found.
#[derive(Clone, Copy, Default)]
struct Matching {
    /// Whether it swallows the white space on its left, and on its right.
    strips: [bool; 2],
    /// Whether it is looked for in the normalized text.
    normalized: bool,
}

impl<'a> Added<'a> {
    pub(super) fn plain(id: usize, text: &'a str) -> Self {
        Self { id, text, special: false, matching: None }
    }

    pub(super) fn read(id: usize, token: Node<'a>, warnings: &mut Vec<Warning>) -> Result<Self> {
        keys::ADDED_TOKEN.review(keys::object(token)?, warnings)?;
        let flag = |key| token.at(key).get_or(false);
        let special = flag("special")?;
        let matching = Matching {
            strips: [flag("lstrip")?, flag("rstrip")?],
            normalized: token.at("normalized").get_or(!special)?,
        };
        Ok(Self { id, text: token.at("content").require()?, special, matching: Some(matching) })
    }
}

pub(super) struct Table {
    /// The rows of the embedding, if they are known.
    rows: Option<usize>,
    tokens: Vec<Option<(String, TokenKind)>>,
    /// Of each added token that a file describes. The last file to do so decides.
    matching: BTreeMap<u32, Matching>,
    /// The added tokens that have no row.
    surplus: BTreeMap<usize, String>,
}

/// A token and a kind for each id, and the ids of the added tokens that are found in special ways.
pub(super) struct Finished {
    pub(super) tokens: Vec<String>,
    pub(super) kinds: Vec<TokenKind>,
    pub(super) strips: [Vec<u32>; 2],
    pub(super) normalized: Vec<u32>,
}

impl Table {
    pub(super) fn new(rows: Option<usize>) -> Self {
        Self { rows, tokens: Vec::new(), matching: BTreeMap::new(), surplus: BTreeMap::new() }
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
            return Err(Error::refused(Code::Inconsistent, message, hint));
        }
        match self.place(id)?.replace((text.to_owned(), kind)) {
            Some((other, _)) => Err(shared_id(id, text, &other)),
            None => Ok(()),
        }
    }

    /// Enters an added token, which other files may have named already.
    pub(super) fn add(&mut self, token: &Added) -> Result<()> {
        let &Added { id, text, special, matching } = token;
        if self.rows.is_some_and(|rows| id >= rows) {
            self.surplus.insert(id, text.to_owned());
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
        self.matching.extend(matching.map(|matching| (id as u32, matching)));
        Ok(())
    }

    /// The id of each of `texts` that is a token.
    pub(super) fn ids_of(&self, texts: &[&str]) -> Vec<Option<u32>> {
        let mut ids: HashMap<&str, Option<u32>> = texts.iter().map(|&text| (text, None)).collect();
        for (id, token) in (0..).zip(&self.tokens) {
            if let Some(found) = token.as_ref().and_then(|(text, _)| ids.get_mut(text.as_str())) {
                *found = Some(id);
            }
        }
        texts.iter().map(|text| ids[text]).collect()
    }

    /// Makes an added token of one that has a role. If it is one already, it is found as before.
    pub(super) fn add_role(&mut self, token: &Added, is_control: bool) {
        let Some(Some((_, kind))) = self.tokens.get_mut(token.id) else { return };
        if is_control || *kind == TokenKind::Normal {
            *kind = TokenKind::Control;
        }
        self.matching.entry(token.id as u32).or_insert(token.matching.unwrap_or_default());
    }

    /// Whether `text` is an added token that is left out.
    pub(super) fn lacks_row_for(&self, text: &str) -> bool {
        self.surplus.values().any(|surplus| surplus == text)
    }

    /// Puts a stand-in in each row that has no token.
    pub(super) fn finish(mut self, warnings: &mut Vec<Warning>) -> Finished {
        if let Some(first) = self.surplus.keys().next() {
            let message = format!(
                "the added tokens from id {first} on have no row in the embedding, and are left out"
            );
            warnings.push(Warning::new(Code::TokensWithoutRows, message));
        }
        self.tokens.resize(self.rows.unwrap_or(self.tokens.len()), None);
        let padding = |id| (format!("[PAD{id}]"), TokenKind::Padding);
        let tokens = self.tokens.into_iter().enumerate();
        let (tokens, kinds) =
            tokens.map(|(id, token)| token.unwrap_or_else(|| padding(id))).unzip();
        let ids_where = |test: &dyn Fn(&Matching) -> bool| {
            self.matching.iter().filter(|(_, found)| test(found)).map(|(&id, _)| id).collect()
        };
        Finished {
            tokens,
            kinds,
            strips: [0, 1].map(|side| ids_where(&|matching| matching.strips[side])),
            normalized: ids_where(&|matching| matching.normalized),
        }
    }
}

fn shared_id(id: usize, one: &str, other: &str) -> Error {
    Error::damaged(Code::InvalidTokenizer, format!("both {one:?} and {other:?} are token {id}"))
}
