//! The order that a GGUF has rows and columns in, where a checkpoint has another.

use std::collections::HashMap;

use super::{Architecture, Axis, DeltaNet, HeadOrder, Mixer, Pairing, Slot, TensorId};
use crate::Tensor;
use crate::views::{self, Shuffle};

impl Architecture {
    /// Puts `tensors`, and the specs that say what their order means, in the order of a GGUF.
    pub(crate) fn reorder_for_gguf(&mut self, tensors: &mut [Tensor]) {
        let ids: HashMap<String, TensorId> =
            self.tensors().into_iter().map(|id| (id.to_string(), id)).collect();
        for tensor in tensors {
            if let Some(moved) = ids.get(&tensor.name).and_then(|&id| self.moved(id, tensor)) {
                *tensor = moved;
            }
        }
        for index in 0..self.layers.len() {
            let is_output_rotated = self.is_rotated(Slot::DeltaOutput.in_layer(index));
            match &mut self.layers[index].mixer {
                Mixer::Attention(attention) => attention.rope.pairing = self.family.gguf_pairing,
                Mixer::DeltaNet(net) if is_output_rotated => net.order = HeadOrder::Tiled,
                Mixer::DeltaNet(net) => {
                    net.order = HeadOrder::Tiled;
                    net.output_order = HeadOrder::Tiled;
                }
            }
        }
    }

    /// The tensor in its new order, if it has one.
    ///
    /// Whatever runs along a reordered axis moves, be it a matrix, a bias or a norm.
    fn moved(&self, id: TensorId, tensor: &Tensor) -> Option<Tensor> {
        match &self.layers[id.layer?].mixer {
            Mixer::Attention(_) if !id.slot.rows().is_rotated_by_rope() => None,
            Mixer::Attention(attention) => match (attention.rope.pairing, self.family.gguf_pairing)
            {
                (Pairing::Halves, Pairing::Adjacent) => {
                    Some(views::interleave_heads(tensor, attention.head_size))
                }
                (Pairing::Adjacent, Pairing::Halves) => {
                    Some(views::deinterleave_heads(tensor, attention.head_size))
                }
                _ => None,
            },
            // A rotation mixes neighbouring columns, so those of a rotated matrix cannot move.
            Mixer::DeltaNet(net) if id.slot.columns() == Axis::DeltaValues => {
                (net.output_order == HeadOrder::Grouped && !self.is_rotated(id))
                    .then(|| views::shuffle_columns(tensor, tiling(net, 0, net.value_size)))
            }
            Mixer::DeltaNet(net) => {
                let (start, size) = net.value_heads_along(id.slot.rows())?;
                (net.order == HeadOrder::Grouped)
                    .then(|| views::shuffle_rows(tensor, tiling(net, start, size)))
            }
        }
    }
}

/// From grouped value heads of `size` each, which begin at `start`, to tiled ones.
fn tiling(net: &DeltaNet, start: usize, size: usize) -> Shuffle {
    let source = |head| net.same_head(head, HeadOrder::Tiled, HeadOrder::Grouped);
    Shuffle { start, size, sources: (0..net.value_heads).map(source).collect() }
}
