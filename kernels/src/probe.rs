//! Measurements of this machine: its read bandwidth, and which layout it multiplies faster.

use std::hint::black_box;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, cast};
use tritpack_ternary::{Activations, Band, Progress, Result, Shape, Survey, Tensor, TritRows};

use crate::isa::{self, Isa, Job};
use crate::{Arena, Input, Kernel, Layout, Loader, Matrix, PANEL, Pool, Products};

/// Random weights with a share `zero_density` of zeros and a scale for each `group` columns. A few
/// rows are made, and repeated.
pub fn random_tensor(name: &str, shape: Shape, zero_density: f64, group: usize) -> Result<Tensor> {
    struct Repeated(Band);

    impl TritRows for Repeated {
        fn read(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
            rows.for_each(|row| band.push_row(&self.0, row % self.0.rows()));
            Ok(())
        }
    }

    let (columns, seed) =
        (shape.columns(), name.bytes().fold(0, |h: u64, b| h.rotate_left(7) ^ u64::from(b)));
    let (mut band, mut random) = (Band::new(columns), fastrand::Rng::with_seed(seed));
    // Powers of two and their near multiples, which F16 holds and which keep sums near one.
    let unit = 2_f32.powi(-(columns.ilog2() as i32) / 2 - 5);
    for _ in 0..shape.rows().min(61) {
        let steps = if group < columns { 16..48 } else { 32..33 };
        band.push_random(&mut random, zero_density, group, |r| {
            unit * f32::from(r.u8(steps.clone()))
        })?;
    }
    Ok(Tensor::from_trits(name, shape, Repeated(band)))
}

/// The time that the pool takes to multiply `matrix` with `inputs`.
pub fn time_product(
    pool: &mut Pool,
    kernel: Kernel,
    matrix: &Matrix,
    inputs: &[&Input],
) -> Duration {
    let shares = pool.shares(matrix.rows(), 0, 4 * PANEL);
    let mut shares: Vec<_> = shares.map(|rows| (rows, Products::default())).collect();
    let start = Instant::now();
    pool.for_each(&mut shares, |_, (rows, out)| matrix.multiply(kernel, rows.clone(), inputs, out));
    start.elapsed()
}

/// The layout that multiplies one token faster from memory, on these threads.
///
/// Both are simply tried, on a small matrix that is flushed from the caches before each run. That
/// covers a slow `pdep`, ample bandwidth and anything else, in a few tens of milliseconds. Where
/// caches cannot be flushed the answer is the 2-bit layout, which is never much slower.
pub fn faster_layout(
    pool: &mut Pool,
    kernel: Kernel,
    zero_density: f64,
    activations: Activations,
) -> Result<Layout> {
    const SIDE: usize = 4096;
    const BUDGET: Duration = Duration::from_millis(30);
    let (start, progress) = (Instant::now(), Progress::default());
    let tensor = random_tensor("probe", Shape::of(&[SIDE, SIDE])?, zero_density, SIDE)?;
    let survey = Survey::of_rows(&tensor, std::iter::once(0..PANEL), &progress)?;
    let mut trials = [Layout::TwoBit, Layout::Bitcos].map(|layout| (layout, None, Duration::MAX));
    pool.for_each(&mut trials, |_, (layout, matrix, _)| {
        *matrix =
            Loader::new(*layout, activations, &progress).load(&tensor, 0..SIDE, Some(&survey)).ok();
    });
    for _ in 0..7 {
        for (_, matrix, best) in &mut trials {
            let flushed = |matrix: &&Matrix| matrix.streams().into_iter().all(isa::evict);
            let Some(matrix) = matrix.as_ref().filter(flushed) else { return Ok(Layout::TwoBit) };
            let input = Input::from_int8(matrix, &[1; SIDE]);
            // Wakes the workers, so that the product is timed without that.
            pool.run(pool.threads(), |_| ());
            *best = time_product(pool, kernel, matrix, &[&input]).min(*best);
        }
        if start.elapsed() > BUDGET {
            break;
        }
    }
    Ok(if trials[1].2 < trials[0].2 { Layout::Bitcos } else { Layout::TwoBit })
}

/// Reads bytes as `N` interleaved streams, and does next to nothing with them.
struct Read<'a, const N: usize, const PREFETCH: bool>(&'a [[u8; 64]]);

impl<const N: usize, const PREFETCH: bool> Job for Read<'_, N, PREFETCH> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let (mut sum, length) = (I::Bytes::zeroed(), self.0.len() / N);
        for i in 0..length {
            for stream in 0..N {
                let line = &self.0[stream * length + i];
                if PREFETCH {
                    isa.prefetch(line.as_ptr().wrapping_add(isa::PREFETCH));
                }
                sum = isa.xor(sum, cast(*line));
            }
        }
        black_box(sum);
    }
}

/// The most bytes a second that the pool reads from `bytes` of memory, over several tries with
/// one stream a thread, prefetched or not, and with four.
pub fn read_bandwidth(pool: &mut Pool, bytes: usize) -> Result<f64> {
    let mut memory = Arena::default().take(bytes)?;
    let share = memory.len() / 64 / pool.threads() / 4 * 4;
    let mut shares: Vec<_> = memory.as_chunks_mut::<64>().0.chunks_exact_mut(share).collect();
    pool.for_each(&mut shares, |_, share| share.fill([1; 64]));
    let times = (0..15).map(|attempt| {
        let start = Instant::now();
        pool.for_each(&mut shares, |_, share| match attempt % 3 {
            0 => Kernel::best().run(Read::<1, false>(share)),
            1 => Kernel::best().run(Read::<1, true>(share)),
            _ => Kernel::best().run(Read::<4, true>(share)),
        });
        start.elapsed()
    });
    let best = times.min().unwrap_or_default();
    Ok((64 * share * shares.len()) as f64 / best.as_secs_f64())
}
