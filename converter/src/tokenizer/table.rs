//! The tokens by id, gathered from files that each know some of them.

use std::collections::BTreeMap;

use foldhash::HashMap;
use tritpack_ternary::{
    Code, Error, Result, Texts, TextsBuilder, TokenKind, Warning, limits, text,
};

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

#[derive(Default)]
pub(super) struct Table {
    /// The rows of the embedding, if they are known.
    rows: Option<usize>,
    texts: TextsBuilder,
    /// For each id, the place of its text among those, and its kind.
    tokens: Vec<Option<(usize, TokenKind)>>,
    /// Of each added token that a file describes. The last file to do so decides.
    matching: BTreeMap<u32, Matching>,
    /// The number of tokens in the tokenizer's model.
    own_count: usize,
    /// The ids of the added tokens that the tokenizer's model lacks, with or without a row.
    appended: HashMap<String, usize>,
    /// The added tokens that a file lists and that have no row.
    surplus: BTreeMap<usize, String>,
    /// The added tokens that a file lists under another id than they get, with that id.
    renumbered: BTreeMap<usize, (String, usize)>,
}

/// A token and a kind for each id, and the ids of the added tokens that are found in special ways.
pub(super) struct Finished {
    pub(super) tokens: Texts,
    pub(super) kinds: Vec<TokenKind>,
    pub(super) strips: [Vec<u32>; 2],
    pub(super) normalized: Vec<u32>,
}

impl Table {
    pub(super) fn new(rows: Option<usize>) -> Self {
        Self { rows, ..Self::default() }
    }

    /// The kind of the token `id`, which is entered as `text` if it is new.
    fn kind_mut(&mut self, id: usize, text: &str) -> Result<&mut TokenKind> {
        let count = limits::TOKENS.check((id as u64).saturating_add(1))?;
        if self.tokens.len() < count {
            self.tokens.resize(count, None);
        }
        let (place, kind) =
            self.tokens[id].get_or_insert_with(|| (self.texts.push(text), TokenKind::Normal));
        let known = &self.texts[*place];
        if known == text { Ok(kind) } else { Err(shared_id(id, text, known)) }
    }

    /// Enters a token of the tokenizer's model.
    pub(super) fn set(&mut self, id: usize, text: &str, kind: TokenKind) -> Result<()> {
        if let Some(rows) = self.rows.filter(|&rows| id >= rows) {
            let message =
                format!("the tokenizer has a token {id}, but the embedding has {rows} rows");
            let hint = "name the tokenizer that was saved with these weights with --tokenizer";
            return Err(Error::refused(Code::Inconsistent, message, hint));
        }
        if let Some(other) = self.text(id) {
            return Err(shared_id(id, text, other));
        }
        self.own_count += 1;
        *self.kind_mut(id, text)? = kind;
        Ok(())
    }

    /// The text of the token `id`.
    pub(super) fn text(&self, id: usize) -> Option<&str> {
        Some(&self.texts[self.tokens.get(id)?.as_ref()?.0])
    }

    pub(super) fn has_row(&self, id: usize) -> bool {
        self.rows.is_none_or(|rows| id < rows)
    }

    /// The id of an added token that the tokenizer's model lacks. The `tokenizers` library numbers
    /// these in the order in which it meets them, whatever ids the files give them.
    pub(super) fn append(&mut self, text: &str) -> usize {
        let next = self.own_count + self.appended.len();
        *self.appended.entry(text.to_owned()).or_insert(next)
    }

    /// Enters an added token, which other files may have named already.
    pub(super) fn add(&mut self, token: &Added) -> Result<()> {
        let &Added { id: listed_id, text, special, matching } = token;
        let is_own = self.text(listed_id).is_some_and(|known| !self.appended.contains_key(known));
        let id = if is_own { listed_id } else { self.append(text) };
        if id != listed_id {
            self.renumbered.insert(id, (text.to_owned(), listed_id));
        }
        if !self.has_row(id) {
            self.surplus.insert(id, text.to_owned());
            return Ok(());
        }
        let kind = self.kind_mut(id, text)?;
        // Engines take this shape for a control token, whatever the file says.
        if special || (text.starts_with("<|") && text.ends_with("|>")) {
            *kind = TokenKind::Control;
        } else if *kind == TokenKind::Normal {
            *kind = TokenKind::UserDefined;
        }
        self.matching.extend(matching.map(|matching| (id as u32, matching)));
        Ok(())
    }

    /// The id of each of `texts` that is a token, with or without a row.
    pub(super) fn ids_of(&self, texts: &[&str]) -> Vec<Option<usize>> {
        let appended = |&text| (text, self.appended.get(text).copied());
        let mut ids: HashMap<&str, Option<usize>> = texts.iter().map(appended).collect();
        for id in 0..self.tokens.len() {
            if let Some(found) = self.text(id).and_then(|text| ids.get_mut(text)) {
                *found = Some(id);
            }
        }
        texts.iter().map(|text| ids[text]).collect()
    }

    /// Makes an added token of one that has a role. If it is one already, it is found as before.
    pub(super) fn add_role(&mut self, token: &Added, is_control: bool) -> Result<()> {
        if !self.has_row(token.id) {
            return Ok(());
        }
        let kind = self.kind_mut(token.id, token.text)?;
        if is_control || *kind == TokenKind::Normal {
            *kind = TokenKind::Control;
        }
        self.matching.entry(token.id as u32).or_insert(token.matching.unwrap_or_default());
        Ok(())
    }

    /// Refuses a template that writes a token without a row, as text or as one of `variables`.
    /// transformers fails on such a prompt, and the file would spell the token as other tokens.
    pub(super) fn check_rows<'a>(
        &'a self,
        template: &str,
        variables: impl Iterator<Item = &'a String>,
    ) -> Result<()> {
        /// Bounds the search. An embedding that was not resized lacks the first tokens too.
        const SEARCHED: usize = 1000;
        let lacks_row =
            |text: &&String| self.appended.get(*text).is_some_and(|&id| !self.has_row(id));
        let written = self.surplus.values().take(SEARCHED).filter(|text| template.contains(*text));
        let Some(token) = variables.filter(lacks_row).chain(written).next() else { return Ok(()) };
        let message = format!(
            "the chat template writes the token `{token:.100}`, which has no row in the embedding"
        );
        let hint = "use the weights that were saved after `resize_token_embeddings`, or name the \
                    tokenizer that was saved with these with --tokenizer";
        Err(Error::refused(Code::Inconsistent, message, hint))
    }

    /// Puts a stand-in in each row that has no token.
    pub(super) fn finish(mut self, warnings: &mut Vec<Warning>) -> Finished {
        const SHOWN: usize = 5;
        if let Some(first) = self.surplus.keys().next() {
            let message = format!(
                "the added tokens from id {first} on have no row in the embedding, and are left out"
            );
            warnings.push(Warning::new(Code::TokensWithoutRows, message));
        }
        if !self.renumbered.is_empty() {
            let moves = self.renumbered.iter().take(SHOWN);
            let moves =
                moves.map(|(id, (text, listed))| format!("`{text:.100}` is {id}, not {listed}"));
            let message = format!(
                "added tokens are numbered without gaps, as in transformers: {}",
                text::list(moves, "and")
            );
            warnings.push(Warning::new(Code::SettingIgnored, message));
        }
        // transformers looks for a token that only `added_tokens.json` lists in the normalized text.
        for &id in self.appended.values() {
            if self.has_row(id) {
                let matching = Matching { normalized: true, ..Matching::default() };
                self.matching.entry(id as u32).or_insert(matching);
            }
        }
        self.tokens.resize(self.rows.unwrap_or(self.tokens.len()), None);
        let mut padding = |id| (self.texts.push(&format!("[PAD{id}]")), TokenKind::Padding);
        let tokens = self.tokens.into_iter().enumerate();
        let (places, kinds): (Vec<_>, _) =
            tokens.map(|(id, token)| token.unwrap_or_else(|| padding(id))).unzip();
        let ids_where = |test: &dyn Fn(&Matching) -> bool| {
            self.matching.iter().filter(|(_, found)| test(found)).map(|(&id, _)| id).collect()
        };
        Finished {
            tokens: places.into_iter().map(|place| &self.texts[place]).collect(),
            kinds,
            strips: [0, 1].map(|side| ids_where(&|matching| matching.strips[side])),
            normalized: ids_where(&|matching| matching.normalized),
        }
    }
}

fn shared_id(id: usize, one: &str, other: &str) -> Error {
    Error::damaged(Code::InvalidTokenizer, format!("both {one:?} and {other:?} are token {id}"))
}
