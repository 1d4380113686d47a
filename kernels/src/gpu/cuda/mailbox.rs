//! Decides which phases of a pass hand their results on through the mailbox.
//! `kernels/cuda/mailbox.cuh` says how they do.
//!
//! A phase that reads its input from the mailbox begins once the phase before the last is done, and
//! so runs beside the end of the last. That is safe if the two share no memory but what is posted.

use std::ops::Range;

use super::abi::{self, Address, MAILBOX_SLOT_BYTES, MAILBOX_SLOTS};

/// A copy in the mailbox is aligned as its original is, up to this many bytes.
const ALIGNMENT: Address = 128;

/// The memory that a step shares with its neighbours in a pass. A step that writes anything
/// else for the next one must not post, as the choice of experts does not.
#[derive(Clone, Debug)]
pub(super) struct Accesses {
    pub input: Range<Address>,
    /// Whether it can take its input from the mailbox.
    pub receives: bool,
    pub output: Range<Address>,
    /// Whether it writes all of its output, and can post it.
    pub posts: bool,
}

/// The addresses of `count` floats.
pub(super) fn floats(first: Address, count: usize) -> Range<Address> {
    first..first + (count * size_of::<f32>()) as Address
}

impl Accesses {
    /// For a step that receives and posts.
    pub fn new(input: Range<Address>, output: Range<Address>) -> Self {
        Self { input, receives: true, output, posts: true }
    }
}

fn overlap(a: &Range<Address>, b: &Range<Address>) -> bool {
    a.start < b.end && b.start < a.end
}

fn contains(outer: &Range<Address>, inner: &Range<Address>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// A phase's input and output offsets in the mailbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct MailboxUse {
    /// How far all its steps' inputs are from their copies, or zero.
    pub input_offset: i64,
    /// The step that posts, by its place in the phase, and how far its output is from the copy.
    pub output_offset: Option<(usize, i64)>,
    /// What that takes of the phase's slot.
    pub posted_bytes: usize,
}

impl MailboxUse {
    pub fn offsets(&self, step: usize) -> abi::MailboxOffsets {
        let output_offset = self.output_offset.filter(|&(poster, _)| poster == step);
        abi::MailboxOffsets {
            input_offset: self.input_offset,
            output_offset: output_offset.map_or(0, |(_, distance)| distance),
        }
    }
}

/// The step of `earlier` whose post lets all of `later` begin early, if there is one. `earlier`
/// leaves its own inputs alone if it has `read_mailbox` instead.
fn poster(earlier: &[&Accesses], read_mailbox: bool, later: &[&Accesses]) -> Option<usize> {
    let disturbs = |next: &Accesses, own: &Accesses| {
        overlap(&next.output, &own.output) || (!read_mailbox && overlap(&next.output, &own.input))
    };
    if later.iter().any(|next| earlier.iter().any(|own| disturbs(next, own))) {
        return None;
    }
    earlier.iter().position(|own| {
        own.posts && later.iter().all(|next| next.receives && contains(&own.output, &next.input))
    })
}

/// How each phase uses the mailbox, given the accesses of its steps if all have declared them.
///
/// What phase `p` posts is read in `p + 1` and emptied in `p + 2`. Every block has seen that by the
/// time that it begins `p + 4`, so four slots are used in rotation. The last phase does not read
/// the mailbox, because none would be left to empty its slot.
pub(super) fn uses(phases: &[Option<Vec<&Accesses>>], mailbox: Address) -> Vec<MailboxUse> {
    let mut uses = vec![MailboxUse::default(); phases.len()];
    for phase in 0..phases.len().saturating_sub(2) {
        let (Some(earlier), Some(later)) = (&phases[phase], &phases[phase + 1]) else { continue };
        let Some(step) = poster(earlier, uses[phase].input_offset != 0, later) else { continue };
        let output = &earlier[step].output;
        let first = output.start - output.start % ALIGNMENT;
        let bytes = (output.end - first) as usize;
        if bytes > MAILBOX_SLOT_BYTES {
            continue;
        }
        let slot = mailbox + (phase % MAILBOX_SLOTS * MAILBOX_SLOT_BYTES) as Address;
        let distance = slot.wrapping_sub(first).cast_signed();
        uses[phase].output_offset = Some((step, distance));
        uses[phase].posted_bytes = bytes;
        uses[phase + 1].input_offset = distance;
    }
    uses
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAILBOX: Address = 1 << 40;

    /// A step from one of some large buffers to another.
    fn step(from: Address, to: Address) -> Accesses {
        Accesses::new(floats(from << 24, 1000), floats(to << 24, 1000))
    }

    /// A phase without steps stands for one that has not declared its accesses.
    fn uses_of(phases: &[&[Accesses]]) -> Vec<MailboxUse> {
        let declared =
            phases.iter().map(|steps| (!steps.is_empty()).then(|| steps.iter().collect()));
        uses(&declared.collect::<Vec<_>>(), MAILBOX)
    }

    /// Whether the second of these phases reads the mailbox, if a third follows.
    fn uses_mailbox(earlier: &[Accesses], later: &[Accesses]) -> bool {
        uses_of(&[earlier, later, &[]])[1].input_offset != 0
    }

    #[test]
    fn a_chain_goes_through_the_slots_in_order_and_its_last_phase_waits() {
        let steps: Vec<_> = (1..8).map(|buffer| [step(buffer, buffer + 1)]).collect();
        let uses = uses_of(&steps.iter().map(|own| &own[..]).collect::<Vec<_>>());
        for (phase, slot) in [0, 1, 2, 3, 0].into_iter().enumerate() {
            let copy = steps[phase][0]
                .output
                .start
                .strict_add_signed(uses[phase].offsets(0).output_offset);
            assert_eq!(copy, MAILBOX + (slot << 20));
            assert_eq!(uses[phase + 1].input_offset, uses[phase].offsets(0).output_offset);
            assert_eq!(uses[phase].posted_bytes, 4000);
        }
        assert_eq!((uses[0].input_offset, uses[5].output_offset), (0, None));
        assert_eq!(uses[6], MailboxUse::default());
    }

    #[test]
    fn a_phase_waits_unless_all_its_input_is_posted() {
        let (first, second) = (step(1, 2), step(2, 3));
        let is_used = |first: &Accesses, second: &Accesses| {
            uses_mailbox(std::slice::from_ref(first), std::slice::from_ref(second))
        };
        assert!(is_used(&first, &second));
        assert!(!is_used(&first, &step(4, 3)));
        assert!(!is_used(&first, &Accesses { input: floats(2 << 24, 1001), ..second.clone() }));
        assert!(!is_used(&first, &Accesses { receives: false, ..second.clone() }));
        assert!(!is_used(&Accesses { posts: false, ..first.clone() }, &second));
        assert!(!is_used(&Accesses { output: floats(2 << 24, 1 << 19), ..first }, &second));
        assert!(!uses_mailbox(&[], &[step(2, 3)]));
        assert!(!uses_mailbox(&[step(1, 2)], &[step(2, 3), step(5, 4)]));
    }

    #[test]
    fn a_phase_waits_if_it_would_overwrite_what_the_last_still_uses() {
        assert!(!uses_mailbox(&[step(1, 2)], &[step(2, 1)]));
        assert!(!uses_mailbox(&[step(1, 2)], &[step(2, 2)]));
        assert!(!uses_mailbox(&[step(1, 3), step(1, 2)], &[step(2, 3)]));
        // The second phase reads a copy of buffer 1, so the third may write the original.
        let uses = uses_of(&[&[step(3, 1)], &[step(1, 2)], &[step(2, 1)], &[]]);
        assert_ne!(uses[2].input_offset, 0);
    }

    #[test]
    fn only_the_step_whose_output_is_wanted_posts() {
        let usage = uses_of(&[&[step(1, 3), step(1, 2)], &[step(2, 4)], &[]])[0];
        assert_eq!(usage.offsets(0).output_offset, 0);
        assert_ne!(usage.offsets(1).output_offset, 0);
    }
}
