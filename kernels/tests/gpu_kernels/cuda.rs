//! CUDA, on the card as it is and posing as other cards.

use fastrand::Rng;
use tritpack_kernels::ComputeLayout;
use tritpack_kernels::exact::{plain, unit_tensor};
use tritpack_kernels::gpu::cuda::{Card, Cuda, Handle, Unpacking, exact, find_card};
use tritpack_kernels::gpu::{Branch, Finish, Gpu, Input, Mirrored, Norm, Rotation, Transform};
use tritpack_ternary::Activations;

use crate::products::{self, assert_exact, plain_products, whole_operands};
use crate::sample;
use crate::steps::{self, Mixture};
use crate::support::{
    Device, EPSILON, GROUPINGS, LAYOUTS, Product, assert_close, dense, download, floats, load,
    ternary,
};

impl Device for Handle {
    type Gpu = Cuda;

    fn with(&self, activations: Activations) -> Cuda {
        Cuda::new(self, activations)
    }
}

fn open_as(change: impl FnOnce(Card) -> Card) -> Handle {
    Handle::open_card(change(find_card().unwrap())).unwrap()
}

fn open() -> Handle {
    Handle::open().unwrap()
}

/// The oldest card that is supported, which has the least shared memory.
fn oldest() -> Handle {
    open_as(|card| Card { capability: (8, 0), shared_bytes: 99 << 10, ..card })
}

fn all_cards() -> [Handle; 4] {
    let after_hopper = open_as(|card| {
        let capability = if card.capability >= (9, 0) { (12, 0) } else { card.capability };
        Card { capability, shared_bytes: 99 << 10, ..card }
    });
    // As if most of it were another program's, so that a pass cannot be resident.
    let shared = open_as(|card| Card { processors: 3 * card.processors, ..card });
    [open(), oldest(), after_hopper, shared]
}

/// Also with the ways of unpacking BITCOS that only benchmarks use.
fn assert_exact_in_every_way(card: &Handle, sizes: [usize; 3], group: usize) {
    let (tensor, values) = whole_operands(sizes, group);
    if sizes[0] == 1 {
        let expected = plain_products(&[&tensor], std::iter::once(values.clone()));
        let mut gpu = card.with(Activations::Token);
        let mut matrix = load(&gpu, &[&tensor], false, ComputeLayout::Bitcos);
        for unpacking in [Unpacking::OneTable, Unpacking::NoTable] {
            matrix.unpack_with(unpacking);
            let found = Product::plain(&tensor, &values).run(&mut gpu, &matrix);
            assert_close(&found, &expected, 0.0, (sizes, group, unpacking));
        }
    }
    assert_exact(card, &GROUPINGS, (tensor, values));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_sums_are_exact_over_ragged_shapes_and_scale_grids() {
    for card in all_cards() {
        for columns in [1, 3, 31, 33, 60, 128, 255, 256, 257, 1028, 6912] {
            for (rows, tokens) in
                [(1, 1), (15, 2), (17, 5), (70, 13), (90, 17), (300, 1), (273, 129)]
            {
                for group in [columns, 128, 256, 32, 50, 1] {
                    if group <= columns && rows * tokens * columns <= 40 << 20 {
                        assert_exact_in_every_way(&card, [tokens, rows, columns], group);
                    }
                }
            }
        }
        // More tiles than a wave of blocks takes, with rings that wrap; then rows too long for them.
        for (rows, columns) in [(40_000, 2816), (20, 200_000)] {
            assert_exact_in_every_way(&card, [1, rows, columns], columns);
        }
        // Enough blocks for the GEMM's large tiles, and several work items for each eight jobs.
        for (rows, tokens, group) in [(9000, 260, 384), (9000, 260, 128), (30_000, 8, 128)] {
            assert_exact_in_every_way(&card, [tokens, rows, 384], group);
        }
        // The same with rows long enough for the stages to go round, whole and cut into parts.
        for (rows, tokens, group) in [(4200, 500, 1536), (4200, 500, 128), (2000, 60, 128)] {
            assert_exact_in_every_way(&card, [tokens, rows, 1536], group);
        }
    }
}

/// On four processors, these take each of Hopper's kernels, and leave tiles over from whole waves.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_sums_are_exact_however_a_gemm_is_planned() {
    let card = open_as(|card| Card { processors: 4, ..card });
    for tokens in [12, 30, 64, 250] {
        for rows in [130, 760, 1030] {
            assert_exact(&card, &GROUPINGS, whole_operands([tokens, rows, 10_240], 128));
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_sums_are_exact_for_all_zeros_no_zeros_and_extreme_activations() {
    const COLUMNS: usize = 2100;
    let card = open();
    products::all_zeros_no_zeros_and_extreme_activations(&card);
    // Rounding never gives -128, but callers with their own int8 can.
    let activations = [-128; 3 * COLUMNS];
    for trits in [-1, 0, 1].map(|trit| vec![trit; 17 * COLUMNS]) {
        let tensor = unit_tensor(&trits, COLUMNS).unwrap();
        for matrix in LAYOUTS.map(|layout| exact::load(&card, &tensor, layout).unwrap()) {
            let sums = exact::multiply(&card, &matrix, &activations).unwrap();
            assert_eq!(sums, plain(&trits, &activations, COLUMNS));
        }
    }
}

/// With 99 kB, BITCOS's table and the codes of such a row leave room for one stage of weights.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_sums_are_exact_where_the_ring_has_a_single_stage() {
    const COLUMNS: usize = 16_384;
    let mut random = Rng::with_seed(9);
    let trits: Vec<i8> = (0..40 * COLUMNS).map(|_| 2 * random.i8(0..2) - 1).collect();
    let (_, activations) = whole_operands([1, 1, COLUMNS], COLUMNS);
    assert_exact(&oldest(), &GROUPINGS, (unit_tensor(&trits, COLUMNS).unwrap(), activations));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_stacked_projections_norm_round_and_finish() {
    let widths = [(384, [128, 384]), (200, [100, 50]), (172, [172, 172]), (9000, [9000, 9000])];
    products::stacked_projections(&open(), &widths);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_products_and_embeddings_match_the_decoded_weights_of_every_type() {
    products::every_type(&open(), 83, 6);
    products::every_type(&open(), 83, 45);
    // So small a card is filled by the blocks for many tokens.
    products::every_type(&open_as(|card| Card { processors: 4, ..card }), 99, 45);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_attention_matches_a_plain_causal_softmax() {
    for card in all_cards() {
        steps::attention(&card, &[18, 64, 80, 128, 256].map(|size| (size, None)));
        // The windows are of one position, inside a tile, and over several tiles and spans.
        steps::attention(
            &card,
            &[(64, Some(1)), (80, Some(37)), (128, Some(300)), (256, Some(90))],
        );
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_tokens_go_through_their_own_experts() {
    // These experts are small, and BITCOS should still be expanded in several launches.
    steps::experts(&open_as(|card| Card { expansion_bytes: 256 << 10, ..card }), [1, 3, 1000]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_rotates_blocks_of_every_size_as_the_hadamard_matrix_does() {
    steps::rotated_embedding(&open());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_a_batch_is_rotated_and_rounded_as_its_tokens_are_alone() {
    let mut random = Rng::with_seed(2);
    let mut gpu = open().with(Activations::Group128);
    for (columns, is_normed) in [(1024, false), (4096, false), (5120, true), (35 << 10, true)] {
        let tensor = ternary(&mut random, &[40, columns], 128, |own| 0.5 + own.f32());
        let matrix = load(&gpu, &[&tensor], false, ComputeLayout::TwoBit);
        let signs: Vec<f32> = floats(&mut random, columns).into_iter().map(f32::signum).collect();
        let signs = Mirrored::new(&gpu, &signs).unwrap();
        let transform = Some(Transform::Rotation(Rotation { signs: &signs, block: 1024 }));
        let weights = gpu.upload(&floats(&mut random, columns)).unwrap();
        let norm = is_normed.then_some(Norm { weights: &weights, epsilon: EPSILON });
        let values = gpu.upload(&floats(&mut random, 20 * columns)).unwrap();
        let mut products = |first_row, rows| {
            let mut out = gpu.upload(&[]).unwrap();
            let input = Input { values: &values, first_row, rows, norm };
            let branch = Branch { transform, matrix: &matrix };
            gpu.project(&[branch], input, Finish::Store(1.0), &mut out).unwrap();
            download(&gpu, &out, rows * 40)
        };
        let alone: Vec<f32> = (0..20).flat_map(|row| products(row, 1)).collect();
        // A value near a tie may get the next code, which moves a sum by a thousandth.
        assert_close(&products(0, 20), &alone, 3e-3, columns);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_draws_and_scores_tokens_as_the_cpu_does() {
    sample::agrees_with_the_cpu(&open(), &[1, 37, 5000, 16_385, 151_669]);
    sample::refuses_logits_that_are_not_finite(&open());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_memory_that_is_not_there_is_an_error_and_experts_are_right_again_after_it() {
    const WIDTH: usize = 32;
    // For so many tokens, the experts' hidden values would take 275 GB and all else very little.
    const HIDDEN: usize = 1 << 16;
    const TOO_MANY: usize = 1 << 20;
    let mut gpu = open().with(Activations::Group128);
    assert_eq!(gpu.require("the model", 1 << 42).unwrap_err().code(), "device_memory");

    let mut random = Rng::with_seed(6);
    let router = dense(&[2, WIDTH], &floats(&mut random, 2 * WIDTH));
    let shapes = [[2, HIDDEN, WIDTH], [2, HIDDEN, WIDTH], [2, WIDTH, HIDDEN]];
    let tensors = shapes.map(|shape| ternary(&mut random, &shape, 128, |_| 0.1));
    let mut mixture =
        Mixture::load(&gpu, &[1.0; WIDTH], &router, &tensors, 1, ComputeLayout::TwoBit);
    let values = floats(&mut random, TOO_MANY * WIDTH);
    let expected = mixture.mix(&mut gpu, 5, &values[..5 * WIDTH]).unwrap();

    assert_eq!(mixture.mix(&mut gpu, TOO_MANY, &values).unwrap_err().code(), "device_memory");
    let choices = download(&gpu, &mixture.outputs[1], TOO_MANY);
    assert!(choices[5..].iter().any(|choice| choice.to_bits() == 1), "no token was routed first");
    assert_eq!(mixture.mix(&mut gpu, 5, &values[..5 * WIDTH]).unwrap(), expected);
}
