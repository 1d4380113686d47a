//! Counts what a JSON text holds before it is parsed, since values take many times its room.

use tritpack_ternary::{Result, limits};

#[derive(Default)]
pub(crate) struct Census {
    values: u64,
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
        let mut census = Self::default();
        let mut quoting = Quoting::default();
        let mut depth = 0_i64;
        for &byte in text.iter().filter(|&&byte| quoting.is_bare(byte)) {
            census.values += u64::from(matches!(byte, b',' | b'[' | b'{'));
            census.outer_keys += u64::from(byte == b':' && depth == 1);
            depth += i64::from(byte == b'{') - i64::from(byte == b'}');
        }
        limits::JSON_VALUES.check(census.values)?;
        Ok(census)
    }
}
