//! What `faults.wgsl` reports of a pass.

use tritpack_ternary::Result;

use super::{Buffer, Handle};
use crate::faults::{cache_overflow, non_finite};

pub(super) struct Faults {
    handle: Handle,
    pub buffer: Buffer,
}

impl Faults {
    pub fn new(handle: &Handle) -> Result<Self> {
        Ok(Self { handle: handle.clone(), buffer: handle.buffer(2)? })
    }

    /// Forgets those of the pass before.
    pub fn clear(&mut self) {
        self.buffer.clear();
    }

    /// Fills `bytes` from a buffer, and with the same wait learns whether the pass has failed.
    pub fn read(&self, buffer: &Buffer, bytes: &mut [u8]) -> Result<()> {
        let mut words = [0_u32; 2];
        let own = (&self.buffer, bytemuck::bytes_of_mut(&mut words));
        self.handle.read(&mut [(buffer, bytes), own])?;
        // The cache saturates, so its overflow is never the cause of the other fault.
        match words {
            [0, 0] => Ok(()),
            [0, complement] => Err(cache_overflow(!complement as usize)),
            _ => Err(non_finite()),
        }
    }
}
