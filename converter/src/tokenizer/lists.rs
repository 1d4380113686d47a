//! The tokens and the merges of a `tokenizer.json`.
//!
//! They are nearly all of the file, and a tree of JSON values for them would take most of the time
//! of opening a checkpoint. So they are read straight into lists, if they are written the usual way.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use tritpack_ternary::{Result, TextIndex, Texts, TextsBuilder};

use super::keys;
use crate::json::{Census, Document, Node};

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// A merge is a list of its two sides. Old files join them with a space.
struct Merge<'a>([Cow<'a, str>; 2]);

impl<'de: 'a, 'a> Deserialize<'de> for Merge<'a> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Sides;

        fn split<E: de::Error>(joined: &str) -> Result<[&str; 2], E> {
            joined.split_once(' ').map(Into::into).ok_or_else(|| E::custom("no space"))
        }

        impl<'de> Visitor<'de> for Sides {
            type Value = [Cow<'de, str>; 2];

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a pair of tokens")
            }

            fn visit_borrowed_str<E: de::Error>(self, joined: &'de str) -> Result<Self::Value, E> {
                Ok(split(joined)?.map(Cow::Borrowed))
            }

            fn visit_str<E: de::Error>(self, joined: &str) -> Result<Self::Value, E> {
                Ok(split(joined)?.map(|side| side.to_owned().into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, sides: A) -> Result<Self::Value, A::Error> {
                let sides = <[Text; 2]>::deserialize(de::value::SeqAccessDeserializer::new(sides))?;
                Ok(sides.map(|side| side.0))
            }
        }

        from.deserialize_any(Sides).map(Self)
    }
}

/// The tokens with their ids, in the order of the file.
#[derive(Default)]
struct Tokens {
    texts: TextsBuilder,
    ids: Vec<u32>,
}

impl Tokens {
    fn push(&mut self, text: &str, id: u32) {
        self.texts.push(text);
        self.ids.push(id);
    }
}

impl<'de> Visitor<'de> for Tokens {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the id of each token")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut tokens: A) -> Result<Self, A::Error> {
        while let Some((Text(text), id)) = tokens.next_entry()? {
            self.push(&text, id);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Tokens {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

/// The left side and the right side of each merge, in turn.
#[derive(Default)]
struct Merges(TextsBuilder);

impl Merges {
    fn push(&mut self, Merge([left, right]): Merge) {
        self.0.push(&left);
        self.0.push(&right);
    }
}

impl<'de> Visitor<'de> for Merges {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut merges: A) -> Result<Self, A::Error> {
        while let Some(merge) = merges.next_element()? {
            self.push(merge);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Merges {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_seq(Self::default())
    }
}

pub(super) struct Lists {
    texts: Texts,
    ids: Vec<u32>,
    places: TextIndex,
    sides: Texts,
}

impl Lists {
    fn new(Tokens { texts, ids }: Tokens, Merges(sides): Merges) -> Self {
        let texts = texts.finish();
        Self { places: TextIndex::new(&texts), texts, ids, sides: sides.finish() }
    }

    /// Parses the file `name`. If its lists are returned, the document lacks them.
    pub(super) fn parse(name: &str, text: &str) -> Result<(Document, Option<Self>)> {
        #[derive(Deserialize)]
        struct File {
            model: Model,
            #[serde(flatten)]
            rest: Map<String, Value>,
        }

        #[derive(Deserialize)]
        struct Model {
            vocab: Tokens,
            merges: Merges,
            #[serde(flatten)]
            rest: Map<String, Value>,
        }

        Census::of(text.as_bytes())?;
        match serde_json::from_str(text) {
            Ok(File { model, mut rest }) if !model.vocab.ids.is_empty() => {
                rest.insert("model".into(), model.rest.into());
                Ok((Document::of(name, rest), Some(Self::new(model.vocab, model.merges))))
            }
            _ => Ok((Document::parse(name, text)?, None)),
        }
    }

    /// The lists that are still in `model`, or what is wrong with them.
    pub(super) fn of(model: Node) -> Result<Self> {
        let (vocabulary, listed) = (model.at("vocab"), keys::list(model.at("merges"))?);
        if vocabulary.members().next().is_none() {
            return Err(vocabulary.invalid("the id of each token"));
        }
        let (mut tokens, mut merges) = (Tokens::default(), Merges::default());
        for token in vocabulary.members() {
            tokens.push(token.key, token.require()?);
        }
        for merge in listed.items() {
            let sides = Merge::deserialize(merge.value);
            merges.push(sides.map_err(|_| merge.invalid("a pair of tokens"))?);
        }
        Ok(Self::new(tokens, merges))
    }

    /// The id of the token with this `text`.
    pub(super) fn id(&self, text: &str) -> Option<u32> {
        self.places.find(text).map(|place| self.ids[place])
    }

    /// Each token's id and text, in rising order. One that is listed twice has its last id.
    pub(super) fn tokens(&self) -> Vec<(u32, &str)> {
        let is_last = |place: &usize| self.places.repeated().binary_search(place).is_err();
        let places = (0..self.ids.len()).filter(is_last);
        let mut tokens: Vec<_> =
            places.map(|place| (self.ids[place], &self.texts[place])).collect();
        tokens.sort_unstable();
        tokens
    }

    /// The two sides of each merge, in rank order.
    pub(super) fn merges(&self) -> impl Iterator<Item = (&str, &str)> {
        (0..self.sides.len()).step_by(2).map(|left| (&self.sides[left], &self.sides[left + 1]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_that_are_read_straight_are_those_of_the_tree_of_values() {
        let text = r#"{"model": {"vocab": {"a": 7, "\"": 1, "b": 2, "a": 0}, "type": "BPE",
            "merges": ["a b", "\" b c", ["\u0062", "a"]]}, "decoder": null}"#;
        let (rest, straight) = Lists::parse("x", text).unwrap();
        assert_eq!(
            rest.root().value,
            &serde_json::json!({"model": {"type": "BPE"}, "decoder": null})
        );
        let whole = Document::parse("x", text).unwrap();
        for lists in [straight.unwrap(), Lists::of(whole.root().at("model")).unwrap()] {
            assert_eq!(lists.tokens(), [(0, "a"), (1, "\""), (2, "b")]);
            assert!(lists.merges().eq([("a", "b"), ("\"", "b c"), ("b", "a")]));
        }
    }

    #[test]
    fn a_merge_of_one_or_three_tokens_is_named() {
        for merge in [r#""ab""#, r#"["a"]"#, r#"["a","b","c"]"#] {
            let text = format!(r#"{{"model": {{"vocab": {{"a": 0}}, "merges": [{merge}]}}}}"#);
            let (document, None) = Lists::parse("x", &text).unwrap() else { panic!("{merge}") };
            let error = Lists::of(document.root().at("model")).err().unwrap();
            assert!(error.to_string().contains(merge), "{error}");
        }
    }
}
