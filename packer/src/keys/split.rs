//! The `split.*` keys, with the integer types that llama.cpp insists on.

use tritpack_ternary::{Metadata, Result, Value};

const INDEX: &str = "split.no";
const COUNT: &str = "split.count";
const TENSORS: &str = "split.tensors.count";

/// Where a file belongs in a split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    /// From 0.
    pub index: usize,
    pub count: usize,
    /// In all parts together.
    pub tensors: usize,
}

impl Place {
    pub(crate) const MAX_COUNT: usize = u16::MAX as usize;

    pub(crate) fn read(metadata: &Metadata) -> Result<Option<Self>> {
        // `llama-gguf-split --merge` leaves the keys behind, with a count of 0.
        let Some(count @ 2..) = metadata.get(COUNT)? else { return Ok(None) };
        Ok(Some(Self {
            index: metadata.require(INDEX)?,
            count,
            tensors: metadata.require(TENSORS)?,
        }))
    }

    pub(crate) fn keys(self) -> Metadata {
        let mut metadata = Metadata::default();
        if self.count > 1 {
            metadata.set(INDEX, Value::U16(self.index as u16));
            metadata.set(COUNT, Value::U16(self.count as u16));
            metadata.set(TENSORS, Value::I32(self.tensors as i32));
        }
        metadata
    }
}
