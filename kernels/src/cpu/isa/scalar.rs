//! Plain Rust, which runs anywhere and is the specification of the other instruction sets.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Isa, Job, PANEL};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scalar;

type Words = [u32; PANEL];
type Ints = [i32; PANEL];
type Floats = [f32; PANEL];

impl Isa for Scalar {
    type Bytes = Words;
    type Partial = Ints;
    type Ints = Ints;
    type Floats = Floats;

    fn enter<J: Job>(self, job: J) -> J::Output {
        job.run(self)
    }

    fn and(self, a: Words, b: Words) -> Words {
        from_fn(|lane| a[lane] & b[lane])
    }

    fn xor(self, a: Words, b: Words) -> Words {
        from_fn(|lane| a[lane] ^ b[lane])
    }

    fn double(self, a: Words) -> Words {
        a.map(|word| word << 1 & 0xfefe_fefe)
    }

    fn shift_right(self, a: Words, bits: i32) -> Words {
        a.map(|word| word >> bits)
    }

    #[inline]
    fn dot(self, sum: Ints, codes: Words, quad: [i8; 4]) -> Ints {
        self.dot_bytes(sum, codes, quad)
    }

    #[inline]
    fn dot_bytes(self, total: Ints, weights: Words, quad: [i8; 4]) -> Ints {
        from_fn(|lane| {
            let weights = weights[lane].to_ne_bytes().map(|byte| i32::from(byte as i8));
            total[lane] + (0..4).map(|k| weights[k] * i32::from(quad[k])).sum::<i32>()
        })
    }

    fn merge(self, a: Ints, b: Ints) -> Ints {
        from_fn(|lane| a[lane] + b[lane])
    }

    fn shrink(self, sum: Ints, bits: i32) -> Ints {
        sum.map(|lane| lane >> bits)
    }

    fn widen(self, total: Ints, sum: Ints) -> Ints {
        self.merge(total, sum)
    }

    fn to_floats(self, a: Ints) -> Floats {
        a.map(|sum| sum as f32)
    }

    fn load_i8(self, values: [i8; PANEL]) -> Floats {
        values.map(f32::from)
    }

    fn load_f16(self, values: [u16; PANEL]) -> Floats {
        values.map(|bits| f16::from_bits(bits).to_f32_const())
    }

    fn load_bf16(self, values: [u16; PANEL]) -> Floats {
        values.map(|bits| bf16::from_bits(bits).to_f32())
    }

    fn add(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] + b[lane])
    }

    fn mul(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] * b[lane])
    }

    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        self.add(self.mul(a, b), c)
    }
}
