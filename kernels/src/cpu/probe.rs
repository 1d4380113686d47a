//! Measurements of this machine: its read bandwidth, and which layout it multiplies faster.

use std::hint::black_box;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, cast};
use tritpack_ternary::{Activations, Band, Progress, Result, Shape, Survey, Tensor, TritRows};

use crate::ComputeLayout;
use crate::cpu::isa::{self, Isa, Job};
use crate::cpu::{Arena, Input, Kernel, Loader, Matrix, Pool, Products};

/// A random tensor repeats this many rows, so that making one of any size takes no time. A prime
/// keeps the repeats out of step with the panels.
const DISTINCT_ROWS: usize = 61;

/// Random weights with a share `zero_density` of zeros and a scale for each `group` columns. The
/// same name gives the same weights.
pub fn random_tensor(name: &str, shape: Shape, zero_density: f64, group: usize) -> Result<Tensor> {
    struct Repeated(Band);

    impl TritRows for Repeated {
        fn read(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
            rows.for_each(|row| band.push_row(&self.0, row % self.0.rows()));
            Ok(())
        }
    }

    let columns = shape.columns();
    let seed = name.bytes().fold(0, |hash: u64, byte| hash.rotate_left(7) ^ u64::from(byte));
    let mut random = fastrand::Rng::with_seed(seed);
    let mut band = Band::new(columns);
    // A scale is about 32 of these units, which is about 1 / sqrt(columns), so a product is about
    // as large as its input. The unit is a power of two, so F16 holds every scale exactly.
    let unit = 2_f32.powi(-(columns.ilog2() as i32) / 2 - 5);
    for _ in 0..shape.rows().min(DISTINCT_ROWS) {
        // Where a group is a whole row, all rows get the same scale, as in BitNet.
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
    let steps = matrix.steps(kernel, inputs.len(), pool.threads());
    let shares = pool.shares(matrix.rows(), 0, steps.least);
    let mut shares: Vec<_> = shares.map(|rows| (rows, Products::default())).collect();
    let start = Instant::now();
    pool.for_each(&mut shares, |_, (rows, out)| {
        steps.cut(rows.clone()).for_each(|rows| matrix.multiply(kernel, rows, inputs, out));
    });
    start.elapsed()
}

/// The layout that multiplies one token faster from memory, on these threads.
///
/// Both are timed on a small matrix that is flushed from the caches before each run. A trial takes
/// account of a slow `pdep`, ample bandwidth and whatever else a rule about CPUs would miss. Where
/// caches cannot be flushed the answer is the 2-bit layout, which is never much slower.
pub fn faster_layout(
    pool: &mut Pool,
    kernel: Kernel,
    zero_density: f64,
    activations: Activations,
) -> Result<ComputeLayout> {
    const COLUMNS: usize = 4096;
    /// These take 4 MB in 2-bit. A thread needs that much for its run to be long beside its start.
    const ROWS_PER_THREAD: usize = 4096;
    /// More rows would take too long to make.
    const MOST_ROWS: usize = 4 * ROWS_PER_THREAD;
    /// Each round times both layouts, and the median of their ratios counts. The best time of each
    /// would tell of the moments when the memory was idle, which favour the 2-bit layout.
    const ROUNDS: usize = 9;
    /// No round starts after this time, once there are three.
    const BUDGET: Duration = Duration::from_millis(40);
    /// BITCOS must win by this much. It takes longer to load and to multiply with a prompt, and a
    /// whole model gains less by it than a product does.
    const MARGIN: f64 = 0.95;
    if !isa::CAN_EVICT {
        return Ok(ComputeLayout::TwoBit);
    }
    let start = Instant::now();
    let progress = Progress::default();
    let rows = MOST_ROWS.min(pool.threads() * ROWS_PER_THREAD);
    let group = activations.group(COLUMNS);
    let tensor = random_tensor("probe", Shape::of(&[rows, COLUMNS])?, zero_density, group)?;
    let survey = Survey::of_rows(&tensor, std::iter::once(0..DISTINCT_ROWS), &progress)?;
    let mut trials = [ComputeLayout::TwoBit, ComputeLayout::Bitcos].map(|layout| (layout, None));
    pool.for_each(&mut trials, |_, (layout, matrix)| {
        let loader = Loader::new(*layout, activations, &progress);
        *matrix = loader.load(&tensor, 0..rows, Some(&survey)).ok();
    });
    let [(_, Some(two_bit)), (_, Some(bitcos))] = trials else { return Ok(ComputeLayout::TwoBit) };
    let mut time = |matrix: &Matrix| {
        let input = Input::from_int8(matrix, &[1; COLUMNS]);
        // This also wakes the workers, so that waking them is not part of the time.
        let pieces: Vec<_> =
            matrix.streams().into_iter().flat_map(|all| all.chunks(1 << 18)).collect();
        pool.run(pieces.len(), |piece| isa::evict(pieces[piece]));
        time_product(pool, kernel, matrix, &[&input]).as_secs_f64()
    };
    let mut ratios = Vec::new();
    while ratios.len() < 3 || (ratios.len() < ROUNDS && start.elapsed() < BUDGET) {
        ratios.push(time(&bitcos) / time(&two_bit));
    }
    ratios.sort_by(f64::total_cmp);
    Ok(if ratios[ratios.len() / 2] < MARGIN {
        ComputeLayout::Bitcos
    } else {
        ComputeLayout::TwoBit
    })
}

/// Reads cache lines as `N` interleaved streams. It XORs them, so that the reads are not optimized
/// away.
struct Read<'a, const N: usize, const PREFETCH: bool>(&'a [[u8; 64]]);

impl<const N: usize, const PREFETCH: bool> Job for Read<'_, N, PREFETCH> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let mut sum = I::Bytes::zeroed();
        let length = self.0.len() / N;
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

/// The most bytes a second that the pool reads from `bytes` of memory.
///
/// No one way of reading is the fastest on every CPU, so three alternate: one stream a thread, the
/// same with prefetching, and four prefetched streams.
pub fn read_bandwidth(pool: &mut Pool, bytes: usize) -> Result<f64> {
    /// Each way gets five tries, since the machine's other load can only make a try slower.
    const ATTEMPTS: usize = 3 * 5;
    let mut memory = Arena::default().take(bytes)?;
    // A share is a number of cache lines that four streams divide evenly.
    let share = memory.len() / 64 / pool.threads() / 4 * 4;
    let mut shares: Vec<_> = memory.as_chunks_mut::<64>().0.chunks_exact_mut(share).collect();
    // Pages that were never written would all be the system's one page of zeros.
    pool.for_each(&mut shares, |_, share| share.fill([1; 64]));
    let times = (0..ATTEMPTS).map(|attempt| {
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
