//! A list of many short strings, such as the tokens or the merges of a vocabulary.
//!
//! A `Vec<String>` of them would take most of the time of opening a model: an allocation for each
//! string in every copy, and a cache miss for each lookup.

use std::fmt;
use std::hash::BuildHasher;
use std::ops::Index;
use std::sync::Arc;

use foldhash::fast::RandomState;
use hashbrown::hash_table::{Entry, HashTable};

/// Strings that lie one after another in one buffer, which clones share.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Texts(Arc<TextsBuilder>);

/// [`Texts`] that can still grow.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct TextsBuilder {
    joined: String,
    /// Where each string ends. The limits on files keep that far below 4 GB.
    ends: Vec<u32>,
}

impl TextsBuilder {
    /// Adds a string, and gives its place.
    pub fn push(&mut self, text: &str) -> usize {
        self.push_joined(&[text])
    }

    /// The same for the string that `parts` make together.
    pub fn push_joined(&mut self, parts: &[&str]) -> usize {
        self.joined.extend(parts.iter().copied());
        self.ends.push(self.joined.len().try_into().expect("files have smaller limits"));
        self.ends.len() - 1
    }

    /// The strings so far.
    pub fn finish(self) -> Texts {
        Texts(Arc::new(self))
    }
}

impl Index<usize> for TextsBuilder {
    type Output = str;

    #[inline]
    fn index(&self, place: usize) -> &str {
        let start = place.checked_sub(1).map_or(0, |earlier| self.ends[earlier]);
        &self.joined[start as usize..self.ends[place] as usize]
    }
}

impl Texts {
    /// The number of strings.
    pub fn len(&self) -> usize {
        self.0.ends.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.ends.is_empty()
    }

    /// The string at `place`, if there is one.
    pub fn get(&self, place: usize) -> Option<&str> {
        (place < self.len()).then(|| &self[place])
    }

    /// The strings in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &str> + ExactSizeIterator + Clone {
        (0..self.len()).map(|place| &self[place])
    }

    /// The first place of `text`. It searches them all.
    pub fn position(&self, text: &str) -> Option<usize> {
        self.iter().position(|own| own == text)
    }
}

impl Index<usize> for Texts {
    type Output = str;

    #[inline]
    fn index(&self, place: usize) -> &str {
        &self.0[place]
    }
}

impl<T: AsRef<str>> FromIterator<T> for Texts {
    fn from_iter<I: IntoIterator<Item = T>>(texts: I) -> Self {
        let mut builder = TextsBuilder::default();
        for text in texts {
            builder.push(text.as_ref());
        }
        builder.finish()
    }
}

impl fmt::Debug for Texts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// Finds the place of a string among [`Texts`].
pub struct TextIndex {
    texts: Texts,
    places: HashTable<u32>,
    hasher: RandomState,
    repeated: Vec<usize>,
}

impl TextIndex {
    /// A string that is there several times is found at its last place.
    pub fn new(texts: &Texts) -> Self {
        let (mut places, hasher) = (HashTable::with_capacity(texts.len()), RandomState::default());
        let mut repeated = Vec::new();
        for (place, text) in (0_u32..).zip(texts.iter()) {
            let at = |&other: &u32| &texts[other as usize];
            let hash = hasher.hash_one(text);
            match places.entry(hash, |other| at(other) == text, |other| hasher.hash_one(at(other)))
            {
                Entry::Occupied(mut entry) => {
                    repeated.push(std::mem::replace(entry.get_mut(), place) as usize);
                }
                Entry::Vacant(entry) => drop(entry.insert(place)),
            }
        }
        repeated.sort_unstable();
        Self { texts: texts.clone(), places, hasher, repeated }
    }

    /// The place of `text`.
    #[inline]
    pub fn find(&self, text: &str) -> Option<usize> {
        let is_it = |&place: &u32| &self.texts[place as usize] == text;
        self.places.find(self.hasher.hash_one(text), is_it).map(|&place| place as usize)
    }

    /// The places whose string comes again later, in rising order.
    pub fn repeated(&self) -> &[usize] {
        &self.repeated
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_keep_their_bounds_and_are_found_at_their_last_place() {
        let plain = ["ab", "", "é", "a", "ab", "b", "", "ab"];
        let texts = Texts::from_iter(plain);
        assert!(texts.iter().eq(plain) && texts.get(plain.len()).is_none());
        assert_ne!(Texts::from_iter(["a", "b"]), Texts::from_iter(["ab", ""]));
        let index = TextIndex::new(&texts);
        assert_eq!(
            ["ab", "", "é", "ba"].map(|text| index.find(text)),
            [Some(7), Some(6), Some(2), None]
        );
        assert_eq!(index.repeated(), [0, 1, 4]);
    }
}
