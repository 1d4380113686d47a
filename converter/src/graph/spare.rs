//! The parts of a checkpoint that take no part in the logits of a text.

use std::collections::BTreeMap;

use tritpack_ternary::{Code, Warning};

use crate::container::Stored;

/// The starts of their plain names, and what they are.
const PARTS: [(&[&str], &str); 3] = [
    (
        &["model.visual.", "visual.", "vision_tower."],
        "the vision tower, so the model takes only text",
    ),
    (&["mtp.", "model.mtp."], "the layer that drafts several tokens at once (MTP)"),
    (&["lm_head_flash."], "the approximate copy of the head"),
];

/// Whether the tensor with this plain name is in one of those parts.
pub(super) fn is_spare(name: &str) -> bool {
    PARTS.iter().flat_map(|(starts, _)| *starts).any(|start| name.starts_with(start))
}

/// Takes those parts out of `stored`, and says so.
pub(crate) fn leave_out(stored: &mut BTreeMap<String, Stored>, warnings: &mut Vec<Warning>) {
    for (starts, part) in PARTS {
        let before = stored.len();
        stored.retain(|name, _| !starts.iter().any(|start| name.starts_with(start)));
        if stored.len() < before {
            warnings.push(Warning::new(Code::TensorsLeftOut, format!("left out {part}")));
        }
    }
}
