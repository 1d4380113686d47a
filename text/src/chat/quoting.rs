//! Keeps what is said in a chat from becoming the tokens that give the chat its structure.
//!
//! Those *reserved* tokens are the control tokens, and the added tags that a template writes, such
//! as `</tool_response>`. Before rendering, a mark is put after each character of a message at which
//! one could begin. The marks are then taken out of the prompt, and their places are kept. So the
//! text is transformers', and the tokenizer knows which of its brackets are not the template's,
//! even where the template has joined two texts or cut something out of one.

use std::collections::HashSet;

use serde_json::Value;
use tritpack_ternary::{Code, Error, Result, TokenKind, Vocabulary};

// Unicode sets these two aside for a program's own use.
const MARK: char = '\u{fdd0}';
/// Stands before `0` for a text's own [`MARK`], and before `1` for itself.
const ESCAPE: char = '\u{fdd1}';

const BRACKETS: [(char, char); 2] = [('<', '>'), ('[', ']')];
/// The most bytes between a tag's brackets.
const TAG_BYTES: usize = 64;
/// The most marks in a chat, which bounds how much they lengthen it.
const MAX_MARKS: usize = 1 << 18;

/// Whether a template's filters must leave `character` as it is.
pub(super) fn is_own(character: char) -> bool {
    matches!(character, MARK | ESCAPE)
}

/// Which reserved tokens a text is kept from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Level {
    /// Only control tokens. A system message may name the tags, and an answer has its own.
    Control,
    /// All of them.
    All,
}

/// A prompt, as the template has written it.
pub(crate) struct Rendered {
    pub text: String,
    /// In rising order, the offsets of the characters that no reserved token may hold.
    pub quoted: Vec<usize>,
}

pub(crate) struct Quoting {
    reserved: HashSet<u32>,
    /// The opening brackets that reserved tokens begin with.
    brackets: Vec<char>,
    /// The control tokens that begin with none.
    unbracketed: Vec<String>,
    /// The tags that the templates spell out, and so may look for in a text, other than control
    /// tokens. With each is whether it is reserved.
    tags: Vec<(String, bool)>,
}

impl Quoting {
    pub(super) fn new(vocabulary: &Vocabulary) -> Self {
        let templates = vocabulary.templates.iter();
        let tags: HashSet<&str> = templates.flat_map(|(_, template)| tags_in(template)).collect();
        let (mut controls, mut added_tags, mut reserved) = (Vec::new(), Vec::new(), HashSet::new());
        for (id, (text, kind)) in (0..).zip(vocabulary.tokens.iter().zip(&vocabulary.kinds)) {
            let ends_turn = kind.is_added() && vocabulary.stops.contains(&id);
            if ends_turn || matches!(kind, TokenKind::Control | TokenKind::Unknown) {
                controls.push(text);
            } else if kind.is_added() && tags.contains(text) {
                added_tags.push(text);
            } else {
                continue;
            }
            reserved.insert(id);
        }
        let begins_one =
            |&open: &char| controls.iter().chain(&added_tags).any(|t| t.starts_with(open));
        let brackets: Vec<char> = BRACKETS.iter().map(|pair| pair.0).filter(begins_one).collect();
        let unbracketed =
            controls.iter().filter(|text| !text.is_empty() && !text.starts_with(&brackets[..]));
        let overlaps_control =
            |tag: &str| controls.iter().any(|text| text.starts_with(tag) || tag.starts_with(text));
        let tags = tags.into_iter().filter(|tag| !overlaps_control(tag));
        Self {
            reserved,
            unbracketed: unbracketed.map(|&text| text.to_owned()).collect(),
            tags: tags.map(|tag| (tag.to_owned(), added_tags.contains(&tag))).collect(),
            brackets,
        }
    }

    /// Whether only a template's own text may give `token`.
    pub(crate) fn is_reserved(&self, token: u32) -> bool {
        self.reserved.contains(&token)
    }

    /// Marks all the texts in `value`, its keys included, and adds the marks to `count`.
    pub(super) fn quote(&self, value: &mut Value, level: Level, count: &mut usize) -> Result<()> {
        match value {
            Value::String(text) => *text = self.quoted(text, level, count)?,
            Value::Array(items) => {
                items.iter_mut().try_for_each(|item| self.quote(item, level, count))?;
            }
            Value::Object(members) => {
                for (key, mut member) in std::mem::take(members) {
                    self.quote(&mut member, level, count)?;
                    members.insert(self.quoted(&key, level, count)?, member);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn quoted(&self, text: &str, level: Level, count: &mut usize) -> Result<String> {
        let mut quoted = String::with_capacity(text.len());
        for (offset, character) in text.char_indices() {
            match character {
                MARK => quoted.extend([ESCAPE, '0']),
                ESCAPE => quoted.extend([ESCAPE, '1']),
                _ => quoted.push(character),
            }
            if self.may_begin_reserved(&text[offset..], level) {
                quoted.push(MARK);
                *count += 1;
            }
            if *count > MAX_MARKS {
                let message = format!("the chat has more than the limit of {MAX_MARKS} brackets");
                return Err(Error::refused(Code::LimitExceeded, message, "use a shorter chat"));
            }
        }
        Ok(quoted)
    }

    fn may_begin_reserved(&self, rest: &str, level: Level) -> bool {
        if !rest.starts_with(&self.brackets[..]) {
            return self.unbracketed.iter().any(|token| rest.starts_with(token));
        }
        let is_allowed = |is_reserved: bool| !is_reserved || level == Level::Control;
        !self
            .tags
            .iter()
            .any(|(tag, is_reserved)| rest.starts_with(tag) && is_allowed(*is_reserved))
    }
}

/// Takes the marks out of what a template has made of quoted texts.
pub(super) fn unquote(marked: &str) -> Rendered {
    let mut text = String::with_capacity(marked.len());
    let mut quoted = Vec::new();
    let mut characters = marked.chars();
    while let Some(character) = characters.next() {
        match character {
            MARK => quoted.extend(text.char_indices().next_back().map(|(offset, _)| offset)),
            ESCAPE => text.push(if characters.next() == Some('0') { MARK } else { ESCAPE }),
            _ => text.push(character),
        }
    }
    Rendered { text, quoted }
}

/// Each word in brackets in `template`, with its brackets.
fn tags_in(template: &str) -> impl Iterator<Item = &str> {
    BRACKETS.into_iter().flat_map(move |(open, close)| {
        template.match_indices(open).filter_map(move |(start, _)| {
            let rest = &template[start + 1..];
            let rest = &rest[..rest.floor_char_boundary(TAG_BYTES)];
            let length = rest.find(|c: char| c == close || c == open || c.is_whitespace())?;
            rest[length..].starts_with(close).then(|| &template[start..start + length + 2])
        })
    })
}
