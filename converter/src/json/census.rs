//! Counts what a JSON text holds before it is parsed, since values take many times its room.

use tritpack_ternary::{Result, limits};

/// A node of the B-tree that even an object of one member gets.
const OBJECT_BYTES: u64 = 640;
/// The four slots that a list starts with.
const LIST_BYTES: u64 = 144;
/// A slot in a list that has just doubled, or in a half-full node, and a string's allocation.
const VALUE_BYTES: u64 = 96;
/// A key, and what the readers of a vocabulary or of a list of tensors build for it.
const KEY_BYTES: u64 = 200;
/// A long string is in the parser's buffer, in its value, and in what is made of that.
const TEXT_COPIES: u64 = 3;

#[derive(Default)]
pub(crate) struct Census {
    text_bytes: u64,
    commas: u64,
    objects: u64,
    lists: u64,
    keys: u64,
    /// The keys of the outermost object.
    pub(crate) outer_keys: u64,
}

/// Follows a text byte by byte, to tell what is inside its strings.
#[derive(Default)]
pub(super) struct Quoting {
    is_inside: bool,
    is_escaped: bool,
}

impl Quoting {
    /// Whether `byte`, which comes next, is outside every string.
    pub(super) fn is_bare(&mut self, byte: u8) -> bool {
        self.is_inside ^= byte == b'"' && !self.is_escaped;
        self.is_escaped = byte == b'\\' && !self.is_escaped;
        !self.is_inside
    }
}

impl Census {
    /// Refuses a text with more values than the limit.
    pub(crate) fn of(text: &[u8]) -> Result<Self> {
        let mut census = Self { text_bytes: text.len() as u64, ..Self::default() };
        let mut quoting = Quoting::default();
        let mut depth = 0_i64;
        for &byte in text.iter().filter(|&&byte| quoting.is_bare(byte)) {
            match byte {
                b',' => census.commas += 1,
                b'[' => census.lists += 1,
                b'{' => {
                    census.objects += 1;
                    depth += 1;
                }
                b'}' => depth -= 1,
                b':' => {
                    census.keys += 1;
                    census.outer_keys += u64::from(depth == 1);
                }
                _ => {}
            }
        }
        limits::JSON_VALUES.check(census.values())?;
        Ok(census)
    }

    fn values(&self) -> u64 {
        self.commas + self.objects + self.lists
    }

    /// Refuses a text whose values the process has no memory for.
    pub(crate) fn check_memory(&self) -> Result<()> {
        // The parser stops at the first key that is not a value's.
        let keys = self.keys.min(self.values());
        let containers = self.objects * OBJECT_BYTES + self.lists * LIST_BYTES;
        let contents = self.values() * VALUE_BYTES + keys * KEY_BYTES;
        limits::check_memory(containers + contents + self.text_bytes * TEXT_COPIES)
    }
}
