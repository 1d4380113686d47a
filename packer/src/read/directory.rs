//! From tensor directories to bytes: what each type id means, and where each tensor lies.

use std::collections::{BTreeMap, HashMap, HashSet};

use tritpack_ternary::{Code, Encoding, Error, Extent, ReadAt, Result, Shape};

use super::parts::OpenPart;
use super::{Stored, owners};
use crate::header::{Entry, invalid};
use crate::keys::digests::Recorded;
use crate::layout::{Packed, TYPES};

/// What a type id stands for in one file.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Dense(Encoding),
    Packed(&'static dyn Packed),
}

/// The ids that one engine or another has used for something else.
const CONTESTED: [u32; 5] = [36, 39, 42, 142, 143];

impl Kind {
    fn bytes(self, entry: &Entry) -> Result<u64> {
        let misshapen = |name: &str, reason| invalid(format!("it cannot be {name}: {reason}"));
        match self {
            Self::Packed(packed) => {
                let cost = packed.cost(&Shape::new(entry.dimensions.iter().copied())?);
                cost.map(|cost| cost.bytes()).map_err(|why| misshapen(packed.label().name, why))
            }
            Self::Dense(encoding @ Encoding { name, block, block_bytes, .. }) => {
                let columns = entry.dimensions.last().copied().unwrap_or(1);
                if !columns.is_multiple_of(block as u64) {
                    return Err(misshapen(name, format!("its rows hold {columns} weights")));
                }
                // A size that saturates lies past the end of any file.
                let values = entry.dimensions.iter().fold(1_u64, |n, &d| n.saturating_mul(d));
                let row_scales = (values / columns.max(1)).saturating_mul(encoding.bytes(0) as u64);
                let blocks = (values / block as u64).saturating_mul(block_bytes as u64);
                Ok(blocks.saturating_add(row_scales))
            }
        }
    }
}

/// A tensor and the room that it has, up to the next one or the end of its file.
struct Slot<'a> {
    part: &'a OpenPart,
    entry: &'a Entry,
    start: u64,
    room: u64,
    is_last: bool,
}

impl Slot<'_> {
    fn blame(&self, error: Error) -> Error {
        error.in_tensor(&self.entry.name).in_file(&self.part.path)
    }

    fn is_filled_by(&self, kind: Kind) -> bool {
        let slack = kind.bytes(self.entry).ok().and_then(|bytes| self.room.checked_sub(bytes));
        slack.is_some_and(|slack| slack < self.part.alignment)
    }
}

fn data_start(part: &OpenPart) -> u64 {
    part.header_end.next_multiple_of(part.alignment)
}

/// The slots of a part, in the order of its directory.
fn slots(part: &OpenPart) -> Vec<Slot<'_>> {
    let mut slots: Vec<Slot> = (part.entries.iter())
        .map(|entry| {
            let start = data_start(part).saturating_add(entry.offset);
            Slot { part, entry, start, room: 0, is_last: false }
        })
        .collect();
    let mut by_start: Vec<&mut Slot> = slots.iter_mut().collect();
    by_start.sort_by_key(|slot| slot.start);
    let mut next = None;
    for slot in by_start.into_iter().rev() {
        slot.room = next.unwrap_or(part.content.size()).saturating_sub(slot.start);
        slot.is_last = next.replace(slot.start).is_none();
    }
    slots
}

/// The type that `id` means for `slots`, which are all the tensors that have it.
fn settle(id: u32, slots: &[&Slot], we_wrote_it: bool) -> Result<Kind> {
    let unsupported = |verdict: &str| {
        let (message, hint) = match owners::meanings(id) {
            Some(meanings) => (
                format!("its type id {id} means {meanings}, {verdict}"),
                "start from the model's checkpoint, or from a type that docs/formats.md lists",
            ),
            None => (
                format!("its type id {id} is not known"),
                "docs/formats.md lists the types that are read; the file may be from a newer \
                 engine, or damaged",
            ),
        };
        slots[0].blame(Error::refused(Code::UnsupportedType, message, hint))
    };
    let mismatch = || unsupported("and the tensors' sizes match none of these that tritpack reads");
    if let Some(encoding) = Encoding::from_id(id) {
        let kind = Kind::Dense(encoding);
        let lacks_room = |slot: &&Slot| !kind.bytes(slot.entry).is_ok_and(|size| size <= slot.room);
        let is_another = CONTESTED.contains(&id) && !we_wrote_it && slots.iter().all(lacks_room);
        return if is_another { Err(mismatch()) } else { Ok(kind) };
    }
    let all = || TYPES.iter().copied().filter(|packed| packed.label().id == id);
    let first = all().next().ok_or_else(|| unsupported("which tritpack does not read"))?;
    if we_wrote_it || !CONTESTED.contains(&id) {
        return Ok(Kind::Packed(first));
    }
    // A file's last tensor only breaks a tie, so that a cut file is reported as one.
    let fills = |packed: &&'static dyn Packed, last: bool| {
        slots.iter().all(|slot| slot.is_last != last || slot.is_filled_by(Kind::Packed(*packed)))
    };
    let mut fitting: Vec<_> = all().filter(|packed| fills(packed, false)).collect();
    if fitting.len() > 1 || slots.iter().all(|slot| slot.is_last) {
        fitting.retain(|packed| fills(packed, true));
    }
    match fitting[..] {
        [packed] => Ok(Kind::Packed(packed)),
        [] => Err(mismatch()),
        _ => Err(unsupported("and the tensors' sizes do not tell which")),
    }
}

/// Every tensor of `parts`, and the stretches that lie between them.
pub(super) fn locate(
    parts: &[OpenPart],
    recorded: &HashMap<&str, Recorded>,
) -> Result<(Vec<Stored>, Vec<Extent>)> {
    let slots: Vec<Slot> = parts.iter().flat_map(slots).collect();
    let mut by_id: BTreeMap<u32, Vec<&Slot>> = BTreeMap::new();
    slots.iter().for_each(|slot| by_id.entry(slot.entry.type_id).or_default().push(slot));
    let is_ours = |entry: &Entry| {
        recorded.get(entry.name.as_str()).is_some_and(|r| r.type_id == Some(entry.type_id))
    };
    let kinds = by_id.iter().map(|(&id, slots)| {
        Ok((id, settle(id, slots, slots.iter().all(|slot| is_ours(slot.entry)))?))
    });
    let kinds = kinds.collect::<Result<HashMap<u32, Kind>>>()?;

    let mut stored = Vec::new();
    let mut padding = Vec::new();
    let mut names = HashSet::new();
    for slot in &slots {
        let Slot { part, entry, start, room, .. } = *slot;
        let kind = kinds[&entry.type_id];
        let mut place = || {
            let size = kind.bytes(entry)?;
            let bytes = part.content.slice(start, size)?;
            if is_ours(entry) {
                // Some writers leave the last tensor unpadded, but we do not.
                part.content.slice(start, size.next_multiple_of(part.alignment))?;
            }
            if !names.insert(&entry.name) {
                return Err(invalid("two tensors have this name"));
            } else if !entry.offset.is_multiple_of(part.alignment) {
                return Err(invalid(format!("its offset {} is not aligned", entry.offset)));
            } else if size > room {
                return Err(Error::damaged(
                    Code::OverlappingTensors,
                    "it overlaps the next tensor",
                ));
            }
            padding.push(part.content.slice(start + size, room - size)?);
            Ok(bytes)
        };
        let bytes = place().map_err(|e| slot.blame(e))?;
        let Entry { name, dimensions, type_id, .. } = entry.clone();
        stored.push(Stored {
            name,
            bytes,
            digest: None,
            digest_before_retyping: None,
            dimensions,
            type_id,
            kind,
        });
    }
    for part in parts {
        let first = part.entries.iter().map(|entry| data_start(part) + entry.offset).min();
        let end = first.unwrap_or(part.content.size());
        padding.push(part.content.slice(part.header_end, end - part.header_end)?);
    }
    Ok((stored, padding))
}
