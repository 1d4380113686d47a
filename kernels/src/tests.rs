//! One suite for every kernel. A kernel that the CPU lacks is named, not passed over in silence.

use fastrand::Rng;
use tritpack_ternary::{Activations, Band, Encoding, Progress, Shape, Tensor, views};

use crate::exact::{load, multiply, plain, unit_tensor};
use crate::{Arena, HeadCache, Input, Kernel, Layout, Loader, Matrix, Products};

const LAYOUTS: [Layout; 2] = [Layout::TwoBit, Layout::Bitcos];

fn assert_exact(trits: &[i8], activations: &[i8], columns: usize) {
    let (tensor, expected) =
        (unit_tensor(trits, columns).unwrap(), plain(trits, activations, columns));
    for layout in LAYOUTS {
        for grouping in [Activations::Token, Activations::Group128] {
            let matrix = load(&tensor, layout, grouping).unwrap();
            assert!(matrix.trits() == trits);
            for kernel in Kernel::detected() {
                let sums = multiply(kernel, &matrix, activations, columns);
                assert!(sums == expected, "{kernel:?}, {layout:?}, {}", tensor.shape);
            }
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

#[test]
fn the_fastest_detected_kernel_is_chosen() {
    let names: Vec<_> = Kernel::detected().into_iter().map(Kernel::name).collect();
    let lacking: Vec<_> = Kernel::NAMES.iter().filter(|name| !names.contains(name)).collect();
    println!("tested: {names:?}; this CPU lacks: {lacking:?}");
    // Under an emulator, the runner says which CPU it meant to imitate.
    let wanted = std::env::var("TRITPACK_EXPECT_KERNEL").unwrap_or(names[names.len() - 1].into());
    assert_eq!(Kernel::best().name(), wanted);
}

#[test]
fn sums_are_exact_over_ragged_shapes_and_any_zero_density() {
    let mut random = Rng::with_seed(1);
    for columns in [1, 3, 4, 31, 32, 33, 60, 127, 128, 129, 255, 256, 257, 300, 1028] {
        for (rows, tokens) in [(1, 1), (15, 2), (16, 1), (17, 9), (33, 1), (49, 4), (32, 8)] {
            let zeros = random.f32();
            let trit = |_| if random.f32() < zeros { 0 } else { random.i8(0..2) * 2 - 1 };
            let trits: Vec<i8> = (0..rows * columns).map(trit).collect();
            let activations: Vec<i8> = (0..tokens * columns).map(|_| random.i8(..)).collect();
            assert_exact(&trits, &activations, columns);
        }
    }
}

#[test]
fn sums_are_exact_for_all_zeros_no_zeros_and_extreme_activations() {
    const COLUMNS: usize = 2100;
    for trit in [-1, 0, 1] {
        for (activation, tokens) in [(-128, 1), (127, 1), (-128, 3), (127, 3)] {
            assert_exact(&vec![trit; 17 * COLUMNS], &vec![activation; tokens * COLUMNS], COLUMNS);
        }
    }
}

#[test]
fn scaled_products_are_bit_identical_on_every_kernel_layout_and_batch() {
    let mut random = Rng::with_seed(2);
    let scales: [fn(&mut Rng) -> f32; 3] = [
        |r| f32::from(r.u8(1..)) / 64.0,
        |r| f32::from(r.u8(1..)) * 2_f32.powi(-40),
        |r| r.f32() + 0.5,
    ];
    for ((columns, group), scale) in [(384, 128), (200, 100), (300, 300)].into_iter().zip(scales) {
        let mut band = Band::new(columns);
        (0..21).for_each(|_| band.push_random(&mut random, 0.4, group, scale).unwrap());
        let tensor = Tensor::from_trits("w", Shape::of(&[21, columns]).unwrap(), band);
        let tokens: Vec<_> = (0..5).map(|_| random_floats(&mut random, columns)).collect();
        for grouping in [Activations::Token, Activations::Group128] {
            let matrices = LAYOUTS.map(|layout| load(&tensor, layout, grouping).unwrap());
            let first = products(Kernel::detected()[0], &matrices[0], &tokens);
            // Rounding to 1/127 of the range errs by 0.4% of a uniform value's size on average.
            assert_close(&tensor, &tokens, &first, 0.02);
            for (kernel, matrix) in
                Kernel::detected().into_iter().flat_map(|k| matrices.iter().map(move |m| (k, m)))
            {
                assert_eq!(products(kernel, matrix, &tokens), first, "{kernel:?}");
                assert_eq!(products(kernel, matrix, &tokens[..1]), first[..1], "{kernel:?}");
            }
        }
    }
}

#[test]
fn dense_products_match_their_decoded_weights() {
    let mut random = Rng::with_seed(3);
    let loader = Loader::new(Layout::TwoBit, Activations::Token, &Progress::default());
    for encoding in [Encoding::F32, Encoding::F16, Encoding::BF16, Encoding::Q8_0, Encoding::Q6_K] {
        let columns = if encoding.block == 1 { 77 } else { 512 };
        let values = random_floats(&mut random, 83 * columns);
        let tensor = Tensor::from_values("w", Shape::of(&[83, columns]).unwrap(), &values);
        let tensor = views::encode(&tensor, encoding).unwrap();
        let matrix = loader.load(&tensor, 0..83, None).unwrap();
        for (kernel, count) in Kernel::detected().into_iter().flat_map(|k| [(k, 1), (k, 6)]) {
            let tokens: Vec<_> = (0..count).map(|_| random_floats(&mut random, columns)).collect();
            // Only Q8_0 rounds its activations. The others have just f32 summation error.
            let tolerance = if encoding == Encoding::Q8_0 { 0.02 } else { 1e-5 };
            assert_close(&tensor, &tokens, &products(kernel, &matrix, &tokens), tolerance);
        }
    }
}

#[test]
fn attention_matches_a_plain_causal_softmax() {
    let (mut random, size) = (Rng::with_seed(4), 18);
    let mut vectors = || (0..37).map(|_| random_floats(&mut random, size)).collect::<Vec<_>>();
    let (queries, keys, values) = (vectors(), vectors(), vectors());
    let mut cache = HeadCache::new(&Arena::default(), size, 37).unwrap();
    (0..37).for_each(|position| assert!(cache.store(position, &keys[position], &values[position])));
    for kernel in Kernel::detected() {
        let (slices, mut seen) = (queries.iter().map(Vec::as_slice).collect::<Vec<_>>(), 0);
        cache.attend(
            kernel,
            &slices,
            |query| 0..query + 1,
            |query, mixed| {
                let weight =
                    |key: &Vec<f32>| (dot(&queries[query], key) / (size as f32).sqrt()).exp();
                let weights: Vec<f32> = keys[..=query].iter().map(weight).collect();
                for (d, mixed) in mixed.iter().enumerate() {
                    let column: Vec<f32> = values.iter().map(|value| value[d]).collect();
                    // The cache is F16, which errs by up to 2^-11.
                    assert!(
                        (mixed - dot(&weights, &column) / weights.iter().sum::<f32>()).abs() < 1e-3
                    );
                    seen += 1;
                }
            },
        );
        assert_eq!(seen, 37 * size);
    }
}
