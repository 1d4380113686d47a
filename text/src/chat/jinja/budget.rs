//! What a template may still spend. Values and text are built only through it.

use std::cell::Cell;
use std::rc::Rc;

use tritpack_ternary::{Code, Error, Result, limits};

use super::operators::equal;
use super::value::{Dict, Kind, Sequence, Value};

/// The bytes that are charged for an item of a list, or for a string apart from its text.
pub(super) const ITEM_BYTES: usize = 32;
/// How many times over a template may read or copy the conversation, on top of the fixed limit.
const PASSES_OVER_INPUT: usize = 32;

pub(super) struct Budget {
    steps: Cell<u64>,
    /// Bytes that may still be read or written. They are never given back, so this one figure
    /// bounds both time and memory.
    bytes: Cell<usize>,
    depth: Cell<u64>,
}

/// A level of recursion, which ends when this is dropped.
pub(super) struct Level<'a>(&'a Budget);

impl Drop for Level<'_> {
    fn drop(&mut self) {
        self.0.depth.update(|depth| depth - 1);
    }
}

pub(super) fn exceeded(message: String) -> Error {
    Error::refused(Code::LimitExceeded, message, "")
}

fn check_depth(depth: u64) -> Result<u64> {
    let most = limits::TEMPLATE_DEPTH.max;
    if depth > most {
        return Err(exceeded(format!("it nests deeper than the limit of {most} levels")));
    }
    Ok(depth)
}

impl Budget {
    pub(super) fn new(input_bytes: usize) -> Self {
        let bytes = limits::TEMPLATE_WORK_BYTES.max as usize + PASSES_OVER_INPUT * input_bytes;
        Self { steps: Cell::new(0), bytes: Cell::new(bytes), depth: Cell::new(0) }
    }

    pub(super) fn step(&self) -> Result<()> {
        let most = limits::TEMPLATE_STEPS.max;
        self.steps.update(|steps| steps + 1);
        if self.steps.get() > most {
            return Err(exceeded(format!("it takes more than the limit of {most} steps")));
        }
        Ok(())
    }

    pub(super) fn spend(&self, bytes: usize) -> Result<()> {
        let left = self.bytes.get().checked_sub(bytes).ok_or_else(|| {
            let most = limits::TEMPLATE_WORK_BYTES.max;
            exceeded(format!("it reads and writes more than the limit of {most} bytes"))
        })?;
        self.bytes.set(left);
        Ok(())
    }

    pub(super) fn descend(&self) -> Result<Level<'_>> {
        self.depth.set(check_depth(self.depth.get() + 1)?);
        Ok(Level(self))
    }

    pub(super) fn text(&self) -> Text<'_> {
        Text { budget: self, text: String::new() }
    }

    pub(super) fn string(&self, text: &str) -> Result<Value> {
        self.spend(ITEM_BYTES + text.len())?;
        Ok(Value::Text(text.into()))
    }

    pub(super) fn sequence(
        &self,
        kind: Kind,
        values: impl IntoIterator<Item = Result<Value>>,
    ) -> Result<Value> {
        self.spend(size_of::<Sequence>() + ITEM_BYTES)?;
        let mut items = Vec::new();
        for value in values {
            self.spend(ITEM_BYTES)?;
            items.push(value?);
        }
        items.shrink_to_fit();
        let depth = check_depth(1 + items.iter().map(Value::depth).max().unwrap_or(0))?;
        Ok(Value::Sequence(Rc::new(Sequence { kind, items, depth, taken: Cell::new(0) })))
    }

    /// As [`Self::sequence`], of values that exist already.
    pub(super) fn copies<'v>(
        &self,
        kind: Kind,
        values: impl IntoIterator<Item = &'v Value>,
    ) -> Result<Value> {
        self.sequence(kind, values.into_iter().cloned().map(Ok))
    }

    /// Of two equal keys, the first gives the place and the last the value.
    pub(super) fn dict(
        &self,
        pairs: impl IntoIterator<Item = Result<(Value, Value)>>,
    ) -> Result<Value> {
        self.spend(size_of::<Dict>() + ITEM_BYTES)?;
        let mut entries: Vec<(Value, Value)> = Vec::new();
        'pairs: for pair in pairs {
            self.spend(2 * ITEM_BYTES)?;
            let (key, value) = pair?;
            for entry in &mut entries {
                if equal(self, &entry.0, &key)? {
                    entry.1 = value;
                    continue 'pairs;
                }
            }
            entries.push((key, value));
        }
        entries.shrink_to_fit();
        let deepest = entries.iter().map(|(key, value)| key.depth().max(value.depth())).max();
        let depth = check_depth(1 + deepest.unwrap_or(0))?;
        Ok(Value::Dict(Rc::new(Dict { entries, depth })))
    }
}

/// Text that is paid for as it grows.
pub(super) struct Text<'a> {
    pub budget: &'a Budget,
    text: String,
}

impl Text<'_> {
    pub(super) fn push(&mut self, piece: &str) -> Result<()> {
        self.budget.spend(piece.len().max(1))?;
        self.text.push_str(piece);
        Ok(())
    }

    pub(super) fn push_char(&mut self, c: char) -> Result<()> {
        self.push(c.encode_utf8(&mut [0; 4]))
    }

    pub(super) fn repeat(&mut self, piece: &str, times: usize) -> Result<()> {
        self.budget.spend(piece.len().max(1).saturating_mul(times))?;
        self.text.extend(std::iter::repeat_n(piece, times));
        Ok(())
    }

    pub(super) fn into_string(self) -> String {
        self.text
    }

    pub(super) fn into_value(self) -> Result<Value> {
        self.budget.spend(ITEM_BYTES)?;
        Ok(Value::Text(self.text.into()))
    }
}
