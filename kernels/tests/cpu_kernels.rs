//! One suite for every CPU kernel, with a test for each kernel and claim, as in `avx2::sums_are_..`.
//!
//! A kernel that the CPU lacks shows as ignored. That is decided when the tests run, so it also
//! holds under an emulator and for a binary that was built elsewhere. Rust's own harness can only
//! ignore a test when it is compiled, so this file has its own `main`.

use std::process::ExitCode;

use fastrand::Rng;
use libtest_mimic::{Arguments, Completion, Trial};
use tritpack_kernels::exact::{load, multiply, multiply_on, plain, unit_tensor};
use tritpack_kernels::{
    Arena, ComputeLayout, HeadCache, Input, Kernel, Loader, Matrix, Pool, Products,
};
use tritpack_ternary::{Activations, Band, Encoding, Progress, Shape, Tensor, views};

const LAYOUTS: [ComputeLayout; 2] = [ComputeLayout::TwoBit, ComputeLayout::Bitcos];

/// Pairs each function with its name.
macro_rules! named {
    ($($test:ident,)*) => { [$((stringify!($test), $test as fn(Kernel))),*] };
}

fn main() -> ExitCode {
    let suite = named![
        sums_are_exact_over_ragged_shapes_and_any_zero_density,
        sums_are_exact_for_all_zeros_no_zeros_and_extreme_activations,
        sums_are_exact_for_batches_large_enough_to_be_looked_up,
        sums_are_exact_on_several_threads_and_in_several_batches,
        scaled_products_have_the_scalar_kernels_bits_in_every_layout_and_batch,
        dense_products_match_their_decoded_weights,
        attention_matches_a_plain_causal_softmax,
    ];
    let mut trials = vec![Trial::test("the_fastest_detected_kernel_is_chosen", || {
        the_fastest_detected_kernel_is_chosen();
        Ok(())
    })];
    for name in Kernel::NAMES {
        trials.extend(suite.map(|(claim, test)| on_kernel(name, claim, test)));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn on_kernel(name: &'static str, claim: &str, test: fn(Kernel)) -> Trial {
    Trial::ignorable_test(format!("{name}::{claim}"), move || {
        // `Kernel::named` also refuses a kernel that gives wrong sums, which must fail here.
        let Some(kernel) = Kernel::detected().into_iter().find(|kernel| kernel.name() == name)
        else {
            return Ok(Completion::ignored_with("this CPU lacks the instructions"));
        };
        test(kernel);
        Ok(Completion::Completed)
    })
}

fn assert_exact(kernel: Kernel, trits: &[i8], activations: &[i8], columns: usize) {
    let tensor = unit_tensor(trits, columns).unwrap();
    let expected = plain(trits, activations, columns);
    for layout in LAYOUTS {
        for grouping in [Activations::Token, Activations::Group128] {
            let matrix = load(&tensor, layout, grouping).unwrap();
            assert!(matrix.trits() == trits);
            let sums = multiply(kernel, &matrix, activations, columns);
            assert!(sums == expected, "{layout:?}, {grouping:?}, {}", tensor.shape);
        }
    }
}

fn products(kernel: Kernel, matrix: &Matrix, tokens: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let mut inputs: Vec<Input> = tokens.iter().map(|_| Input::default()).collect();
    for (input, values) in inputs.iter_mut().zip(tokens) {
        input.reset(values.len()).copy_from_slice(values);
        input.prepare_for(matrix);
    }
    let mut out = Products::default();
    matrix.multiply(kernel, 0..matrix.rows(), &inputs.iter().collect::<Vec<_>>(), &mut out);
    (0..tokens.len()).map(|token| out.of(token).to_vec()).collect()
}

fn random_floats(random: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.f32() * 2.0 - 1.0).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

#[track_caller]
fn assert_close(tensor: &Tensor, tokens: &[Vec<f32>], results: &[Vec<f32>], tolerance: f32) {
    let weights = tensor.values().unwrap();
    for (token, results) in tokens.iter().zip(results) {
        for (row, result) in weights.chunks(token.len()).zip(results) {
            let size = (dot(row, row) * dot(token, token) / row.len() as f32).sqrt();
            assert!((result - dot(row, token)).abs() <= tolerance * size, "{}", tensor.shape);
        }
    }
}

fn the_fastest_detected_kernel_is_chosen() {
    let fastest = Kernel::detected().pop().unwrap();
    // Under an emulator, the runner says which kernel it meant to test. A fault in detection then
    // fails here, and does not merely turn that kernel's tests into ignored ones.
    let wanted = std::env::var("TRITPACK_EXPECT_KERNEL").unwrap_or(fastest.name().into());
    assert_eq!(Kernel::best().name(), wanted);
}

fn sums_are_exact_over_ragged_shapes_and_any_zero_density(kernel: Kernel) {
    let mut random = Rng::with_seed(1);
    for columns in [1, 3, 4, 31, 32, 33, 60, 127, 128, 129, 255, 256, 257, 300, 1028] {
        for (rows, tokens) in
            [(1, 1), (15, 2), (16, 1), (17, 9), (33, 1), (49, 4), (18, 5), (35, 14), (32, 8)]
        {
            let zeros = random.f32();
            let trit = |_| if random.f32() < zeros { 0 } else { random.i8(0..2) * 2 - 1 };
            let trits: Vec<i8> = (0..rows * columns).map(trit).collect();
            let activations: Vec<i8> = (0..tokens * columns).map(|_| random.i8(..)).collect();
            assert_exact(kernel, &trits, &activations, columns);
        }
    }
}

fn sums_are_exact_for_all_zeros_no_zeros_and_extreme_activations(kernel: Kernel) {
    const COLUMNS: usize = 2100;
    for trit in [-1, 0, 1] {
        for (activation, tokens) in [(-128, 1), (127, 1), (-128, 3), (127, 3)] {
            let trits = vec![trit; 17 * COLUMNS];
            assert_exact(kernel, &trits, &vec![activation; tokens * COLUMNS], COLUMNS);
        }
    }
}

fn sums_are_exact_for_batches_large_enough_to_be_looked_up(kernel: Kernel) {
    const ROWS: usize = 259;
    let mut random = Rng::with_seed(5);
    for (columns, tokens) in [(1, 24), (33, 65), (224, 32), (225, 25), (500, 35)] {
        let trits: Vec<i8> = (0..ROWS * columns).map(|_| random.i8(-1..=1)).collect();
        let activations: Vec<i8> = (0..tokens * columns).map(|_| random.i8(..)).collect();
        assert_exact(kernel, &trits, &activations, columns);
    }
    // In each row and each token, all terms push a 16-bit sum the same way.
    let columns = 512;
    let trits: Vec<i8> = (0..ROWS * columns).map(|i| (i / columns % 3) as i8 - 1).collect();
    let activations: Vec<i8> = (0..24 * columns).map(|i| [-128, 127][i / columns % 2]).collect();
    assert_exact(kernel, &trits, &activations, columns);
}

fn sums_are_exact_on_several_threads_and_in_several_batches(kernel: Kernel) {
    const COLUMNS: usize = 40;
    let mut random = Rng::with_seed(6);
    let trits: Vec<i8> = (0..333 * COLUMNS).map(|_| random.i8(-1..=1)).collect();
    let activations: Vec<i8> = (0..257 * COLUMNS).map(|_| random.i8(..)).collect();
    let tensor = unit_tensor(&trits, COLUMNS).unwrap();
    let matrix = load(&tensor, ComputeLayout::TwoBit, Activations::Token).unwrap();
    let sums = multiply_on(&mut Pool::new(3).unwrap(), kernel, &matrix, &activations, COLUMNS);
    assert!(sums == plain(&trits, &activations, COLUMNS));
}

fn scaled_products_have_the_scalar_kernels_bits_in_every_layout_and_batch(kernel: Kernel) {
    let scalar = Kernel::named("scalar").unwrap();
    let mut random = Rng::with_seed(2);
    let scales: [fn(&mut Rng) -> f32; 3] = [
        |r| f32::from(r.u8(1..)) / 64.0,
        |r| f32::from(r.u8(1..)) * 2_f32.powi(-40),
        |r| r.f32() + 0.5,
    ];
    let rows_and_groups = [(384, 128), (200, 100), (300, 300)].into_iter().zip(scales);
    let cases = rows_and_groups.flat_map(|own| [(own, 21, 5), (own, 257, 33)]);
    for (((columns, group), scale), rows, count) in cases {
        let mut band = Band::new(columns);
        (0..rows).for_each(|_| band.push_random(&mut random, 0.4, group, scale).unwrap());
        let tensor = Tensor::from_trits("w", Shape::of(&[rows, columns]).unwrap(), band);
        let tokens: Vec<_> = (0..count).map(|_| random_floats(&mut random, columns)).collect();
        for grouping in [Activations::Token, Activations::Group128] {
            let matrices = LAYOUTS.map(|layout| load(&tensor, layout, grouping).unwrap());
            let first = products(scalar, &matrices[0], &tokens);
            // Rounding to 1/127 of the range errs by 0.4% of a uniform value's size on average.
            assert_close(&tensor, &tokens, &first, 0.02);
            for matrix in &matrices {
                assert_eq!(products(kernel, matrix, &tokens), first);
                assert_eq!(products(kernel, matrix, &tokens[..1]), first[..1]);
            }
        }
    }
}

fn dense_products_match_their_decoded_weights(kernel: Kernel) {
    let mut random = Rng::with_seed(3);
    let loader = Loader::new(ComputeLayout::TwoBit, Activations::Token, &Progress::default());
    for encoding in [Encoding::F32, Encoding::F16, Encoding::BF16, Encoding::Q8_0, Encoding::Q6_K] {
        let columns = if encoding.block == 1 { 77 } else { 512 };
        let values = random_floats(&mut random, 83 * columns);
        let tensor = Tensor::from_values("w", Shape::of(&[83, columns]).unwrap(), &values);
        let tensor = views::encode(&tensor, encoding).unwrap();
        let matrix = loader.load(&tensor, 0..83, None).unwrap();
        for count in [1, 6] {
            let tokens: Vec<_> = (0..count).map(|_| random_floats(&mut random, columns)).collect();
            // Only Q8_0 rounds its activations. The others have just f32 summation error.
            let tolerance = if encoding == Encoding::Q8_0 { 0.02 } else { 1e-5 };
            assert_close(&tensor, &tokens, &products(kernel, &matrix, &tokens), tolerance);
        }
    }
}

fn attention_matches_a_plain_causal_softmax(kernel: Kernel) {
    const SIZE: usize = 18;
    const POSITIONS: usize = 37;
    let mut random = Rng::with_seed(4);
    let mut vectors = || (0..POSITIONS).map(|_| random_floats(&mut random, SIZE)).collect();
    let queries: Vec<Vec<f32>> = vectors();
    let keys = vectors();
    let values = vectors();
    let mut cache = HeadCache::new(&Arena::default(), SIZE, POSITIONS).unwrap();
    for position in 0..POSITIONS {
        assert!(cache.store(position, &keys[position], &values[position]));
    }
    let slices: Vec<&[f32]> = queries.iter().map(Vec::as_slice).collect();
    let mut seen = 0;
    let windows = [POSITIONS, 1, 5, 17];
    for window in windows {
        let visible = |query: usize| (query + 1).saturating_sub(window)..query + 1;
        cache.attend(kernel, &slices, visible, |query, mixed| {
            let weight = |key: &Vec<f32>| (dot(&queries[query], key) / (SIZE as f32).sqrt()).exp();
            let weights: Vec<f32> = keys[visible(query)].iter().map(weight).collect();
            for (d, mixed) in mixed.iter().enumerate() {
                let column: Vec<f32> = values[visible(query)].iter().map(|row| row[d]).collect();
                let expected = dot(&weights, &column) / weights.iter().sum::<f32>();
                // The cache is F16, which errs by up to 2^-11.
                assert!((mixed - expected).abs() < 1e-3);
                seen += 1;
            }
        });
    }
    assert_eq!(seen, windows.len() * POSITIONS * SIZE);
}
