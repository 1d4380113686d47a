//! The mean of f32s, rounded at each step as PyTorch rounds it on an x86 CPU.
//!
//! Training drives some master weights to within a bit of absmean's threshold, so the last bit of
//! the mean decides their trits.

use std::array;

/// PyTorch splits a longer sum between threads.
const GRAIN: usize = 32_768;
/// Beyond two grains, its result depends on the number of threads.
pub(crate) const MAX_VALUES: usize = 2 * GRAIN;

const LANES: usize = 8;
/// It keeps four vectors of partial sums.
type Row = [f32; 4 * LANES];
/// The rows that are summed before their sum moves up a level.
const FAN_IN: usize = 16;

/// The mean of up to [`MAX_VALUES`] `values`.
pub(crate) fn mean(values: &[f32]) -> f32 {
    let share = if values.len() > GRAIN { values.len().div_ceil(2) } else { GRAIN };
    values.chunks(share).map(sum).sum::<f32>() / values.len() as f32
}

fn sum(values: &[f32]) -> f32 {
    let (rows, rest) = values.as_chunks();
    let (vectors, scalars) = rest.as_chunks::<LANES>();
    let row = cascade(rows);
    let partial_sums = row.as_chunks().0;
    let lanes = add_up(partial_sums[..1].iter().chain(vectors).chain(&partial_sums[1..]));
    scalars.iter().chain(&lanes).sum()
}

/// Sums whole groups of rows, then whole groups of those sums, and last what each level left over.
fn cascade(rows: &[Row]) -> Row {
    let mut level = rows.to_vec();
    let mut left_over = Vec::new();
    while !level.is_empty() {
        let (groups, rest) = level.as_chunks::<FAN_IN>();
        left_over.push(add_up(rest));
        level = groups.iter().map(add_up).collect();
    }
    add_up(&left_over)
}

fn add_up<'a, const N: usize>(rows: impl IntoIterator<Item = &'a [f32; N]>) -> [f32; N] {
    rows.into_iter().fold([0.0; N], |sums, row| array::from_fn(|lane| sums[lane] + row[lane]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bits_are_pytorch_s() {
        // From `(torch.arange(n) * 7919 % 1009).float().div(1009).mean()` on two threads.
        let expected = [
            (40, 0x3efc792d),
            (77, 0x3f02b5cc),
            (1280, 0x3eff5e88),
            (5003, 0x3effda9f),
            (16384, 0x3effc0cc),
            (32768, 0x3effc008),
            (40001, 0x3effc12e),
            (65536, 0x3effc07e),
        ];
        for (count, bits) in expected {
            let values: Vec<f32> =
                (0..count).map(|i: u32| (i * 7919 % 1009) as f32 / 1009.0).collect();
            assert_eq!(mean(&values).to_bits(), bits, "{count}");
        }
    }
}
