//! Compares each step of an engine with the reference.
//!
//! The engine takes a text in several passes, and the result of every step is recorded. The
//! reference then does each step from the engine's own input to it, rounding as the engine does and
//! taking its choice of experts. So no error is passed on from one step to the next, depth makes no
//! difference, and a failure names its step.
//!
//! The work is divided so that its cost does not grow with the product of depth and length. A
//! [`Trace`] takes every layer through a short text. An [`Excerpt`], which is the first layer of
//! each kind, goes through long ones.

mod excerpt;
mod judge;
mod plan;
mod trace;

pub use excerpt::Excerpt;
pub use trace::{Trace, Traced};

/// The result of a comparison.
#[derive(Clone, Debug, Default)]
pub struct Agreement {
    /// The steps of the model that were compared.
    pub steps: usize,
    /// The highest position at which they were.
    pub last_position: usize,
    /// The largest error in all steps, as a share of its bound.
    pub worst_share: f32,
    /// For each step that left its bound: its name, a colon, and where it first did.
    pub failures: Vec<String>,
}

impl Agreement {
    /// Adds the result for another text, in the same steps or some of them.
    pub fn merge(&mut self, other: Self) {
        self.steps = self.steps.max(other.steps);
        self.last_position = self.last_position.max(other.last_position);
        self.worst_share = self.worst_share.max(other.worst_share);
        for failure in other.failures {
            let step = failure.split(':').next();
            if self.failures.iter().all(|known| known.split(':').next() != step) {
                self.failures.push(failure);
            }
        }
    }
}
