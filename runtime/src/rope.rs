//! The frequencies that rope rotates by, under each kind of scaling.

use std::f64::consts::TAU;

use tritpack_kernels::floats;
use tritpack_ternary::{Architecture, Model, Result, Rope, RopeScaling, Slot, TensorId};

/// The rope factors that a text is rotated by. Only LongRoPE has a second set, for long texts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeClass {
    /// The usual ones.
    Short,
    /// LongRoPE's, for a text that passes the length that the model was first trained on.
    Long,
}

impl RopeClass {
    /// That of a text of `length` tokens in all.
    pub(crate) fn of(architecture: &Architecture, length: usize) -> Self {
        let is_long = architecture.attentions().any(|attention| match attention.rope.scaling {
            RopeScaling::Long { original_context, .. } => length > original_context,
            _ => false,
        });
        if is_long { Self::Long } else { Self::Short }
    }
}

/// Something for each of a program's ropes, in each class.
pub(crate) struct ByRope<T>(Vec<[T; 2]>);

impl<T> ByRope<T> {
    /// Works out every set of frequencies, and has `load` put it on a device.
    pub fn load(
        model: &Model,
        ropes: &[Rope],
        load: impl Fn(Frequencies) -> Result<T>,
    ) -> Result<Self> {
        let both = |rope| {
            let short = Frequencies::new(model, rope, RopeClass::Short)?;
            let long = Frequencies::new(model, rope, RopeClass::Long)?;
            Ok([load(short)?, load(long)?])
        };
        ropes.iter().map(both).collect::<Result<_>>().map(Self)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, rope: usize, class: RopeClass) -> &T {
        &self.0[rope][class as usize]
    }
}

/// Pair `i` of a head at position `p` rotates by `p * of_pairs[i]` and grows by `magnitude`.
#[derive(Clone, Debug)]
pub(crate) struct Frequencies {
    pub of_pairs: Vec<f32>,
    pub magnitude: f32,
}

impl Frequencies {
    fn new(model: &Model, rope: &Rope, class: RopeClass) -> Result<Self> {
        let size = rope.width as f64;
        let base = f64::from(rope.base);
        let divisors = match rope.scaling {
            RopeScaling::Long { .. } if class == RopeClass::Long => Slot::LongDivisors,
            RopeScaling::Long { .. } => Slot::ShortDivisors,
            _ => Slot::RopeDivisors,
        };
        let divisors = match model.tensor(&TensorId::outer(divisors).to_string()) {
            Some(tensor) if rope.width > 0 => tensor.values()?,
            _ => vec![1.0; rope.width / 2],
        };
        let slowing = |pair: f64| match rope.scaling {
            RopeScaling::Linear(factor) => 1.0 / f64::from(factor),
            RopeScaling::Yarn { factor, original_context } => {
                // Pairs that turn 32 times in the first length keep their speed, those that turn
                // less than once are slowed fully, and a ramp joins the two.
                let pair_that_turns = |turns: f64| {
                    size * (original_context as f64 / (turns * TAU)).ln() / (2.0 * base.ln())
                };
                let low = pair_that_turns(32.0).floor().max(0.0);
                let high = pair_that_turns(1.0).ceil().min(size - 1.0);
                let ramp = ((pair - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
                1.0 - ramp + ramp / f64::from(factor)
            }
            _ => 1.0,
        };
        let frequencies = divisors.iter().zip(0..).map(|(&divisor, pair)| {
            let pair = f64::from(pair);
            (base.powf(-2.0 * pair / size) * slowing(pair) / f64::from(divisor)) as f32
        });
        let magnitude = match rope.scaling {
            RopeScaling::Yarn { factor, .. } => 1.0 + 0.1 * factor.max(1.0).ln(),
            RopeScaling::Long { magnitude, .. } => magnitude,
            _ => 1.0,
        };
        Ok(Self { of_pairs: frequencies.collect(), magnitude })
    }

    /// The sine and cosine for each pair at `position`, times the magnitude.
    pub fn sin_cos(&self, position: usize) -> impl Iterator<Item = (f32, f32)> {
        floats::rope_sin_cos(&self.of_pairs, self.magnitude, position)
    }
}
