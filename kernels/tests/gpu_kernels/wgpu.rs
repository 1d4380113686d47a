//! wgpu, on the adapter as it is and as a meagre one.

use tritpack_kernels::ComputeLayout;
use tritpack_kernels::exact::unit_tensor;
use tritpack_kernels::gpu::wgpu::{Adapter, Handle, Limits, Wgpu};
use tritpack_kernels::gpu::{Branch, Finish, Gpu, Input, Mirrored, Norm, Rotation, Transform};
use tritpack_ternary::Activations;

use crate::support::{Device, EPSILON, Product, dense, embed, load};
use crate::{products, sample, steps};

impl Device for Handle {
    type Gpu = Wgpu;

    fn with(&self, activations: Activations) -> Wgpu {
        Wgpu::new(self, activations).unwrap()
    }
}

fn open() -> Handle {
    Handle::open().unwrap()
}

/// Without subgroups, and with limits so low that matrices and dispatches are split.
fn meagre() -> Handle {
    let limits = Limits {
        uses_subgroups: false,
        binding_bytes: 256 << 10,
        workgroup_threads: 256,
        workgroup_bytes: 16 << 10,
        work: 1 << 20,
    };
    Handle::with_limits(Adapter::chosen().unwrap(), limits).unwrap()
}

/// One grouping for each case, since every variant of a kernel takes a while to compile.
fn assert_exact(adapter: &Handle, sizes: [usize; 3], group: usize) {
    let grouping = if group == sizes[2] { Activations::Token } else { Activations::Group128 };
    products::assert_exact(adapter, &[grouping], products::whole_operands(sizes, group));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn sums_are_exact_over_ragged_shapes_and_scale_grids() {
    for adapter in [open(), meagre()] {
        for columns in [1, 3, 31, 33, 60, 128, 255, 256, 257, 1020] {
            for group in [columns, 128, 256, 32, 50].into_iter().filter(|&own| own <= columns) {
                for (tokens, rows) in [(1, 1), (1, 15), (1, 300), (13, 17), (40, 273)] {
                    assert_exact(&adapter, [tokens, rows, columns], group);
                }
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn sums_are_exact_for_tall_and_wide_matrices_and_small_batches() {
    let adapter = open();
    let meagre = meagre();
    // Several tiles in a workgroup, several segments to round, and rows too long to round there.
    for [rows, columns] in [[40_001, 132], [20_001, 2052], [70, 6912], [19, 12_288], [19, 50_000]] {
        assert_exact(&adapter, [1, rows, columns], 128);
    }
    // Batches whose slices take several segments, and unequal numbers of them.
    assert_exact(&adapter, [70, 150, 1408], 128);
    assert_exact(&adapter, [33, 70, 2304], 2304);
    assert_exact(&meagre, [1, 4001, 6912], 6912);
    assert_exact(&meagre, [2, 4001, 900], 128);
    assert_exact(&meagre, [3, 33, 20], 1);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn sums_are_exact_for_all_zeros_no_zeros_and_extreme_activations() {
    products::all_zeros_no_zeros_and_extreme_activations(&open());
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn stacked_projections_norm_round_and_finish() {
    products::stacked_projections(&open(), &[(384, [128, 384]), (200, [100, 50])]);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn products_and_embeddings_match_the_decoded_weights_of_every_type() {
    products::every_type(&meagre(), 403, 6);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn attention_over_several_spans_matches_a_plain_causal_softmax() {
    steps::attention(&open(), &[(128, None), (512, Some(37)), (18, Some(37)), (96, Some(100))]);
    steps::attention(&meagre(), &[(18, Some(300))]);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn tokens_go_through_their_own_experts_wherever_those_are_split() {
    steps::experts(&meagre(), [1, 5, 100]);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_rotated_embedding_is_undone_as_the_hadamard_matrix_does() {
    steps::rotated_embedding(&open());
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn tokens_are_drawn_and_scored_as_on_the_cpu() {
    for (device, largest) in [(open(), 9000), (meagre(), 1500)] {
        sample::agrees_with_the_cpu(&device, &[1, 37, largest]);
        sample::refuses_logits_that_are_not_finite(&device);
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn every_kernel_that_reads_an_input_reports_a_value_that_a_norm_cannot_take() {
    const COLUMNS: usize = 1024;
    let mut gpu = open().with(Activations::Group128);
    let zeros =
        [unit_tensor(&[0; COLUMNS], COLUMNS).unwrap(), dense(&[1, COLUMNS], &[0.0; COLUMNS])];
    let [ternary, floats] =
        zeros.each_ref().map(|own| load(&gpu, &[own], false, ComputeLayout::TwoBit));
    let ones = Mirrored::new(&gpu, &[1.0; COLUMNS]).unwrap();
    let transform = Some(Transform::Rotation(Rotation { signs: &ones, block: 128 }));
    let branches =
        [Branch::plain(&ternary), Branch::plain(&floats), Branch { transform, matrix: &ternary }];
    let mut out = gpu.upload(&[]).unwrap();
    for (branch, tokens) in branches.into_iter().flat_map(|branch| [(branch, 1), (branch, 9)]) {
        for value in [f32::NAN, f32::NEG_INFINITY, 1e20, 1e15] {
            // A new pass forgets the last one's faults.
            embed(&mut gpu, &zeros[1], None, &[0], &[]);
            let mut values = vec![1.0; tokens * COLUMNS];
            values[tokens * COLUMNS - 247] = value;
            let values = gpu.upload(&values).unwrap();
            let input =
                Input::new(&values, tokens, Some(Norm { weights: &ones.device, epsilon: EPSILON }));
            gpu.project(&[branch], input, Finish::Store(1.0), &mut out).unwrap();
            let code = gpu.read(&out, &mut [0.0]).err().map(|error| error.code());
            assert_eq!(code, (value != 1e15).then_some("non_finite"), "{value}, {tokens}");
        }
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_buffer_too_large_and_a_lost_device_are_errors() {
    let adapter = open();
    assert_eq!(adapter.buffer(1 << 40).err().unwrap().code(), "device_memory");
    let mut gpu = adapter.with(Activations::Token);
    let tensor = unit_tensor(&[1; 4], 4).unwrap();
    let matrix = load(&gpu, &[&tensor], false, ComputeLayout::TwoBit);
    assert_eq!(Product::plain(&tensor, &[127.0; 4]).run(&mut gpu, &matrix), [508.0]);

    let values = gpu.upload(&[1.0; 4]).unwrap();
    let mut out = gpu.upload(&[0.0]).unwrap();
    adapter.lose();
    let input = Input::new(&values, 1, None);
    let queued = gpu.project(&[Branch::plain(&matrix)], input, Finish::Store(1.0), &mut out);
    let error = queued.and_then(|()| gpu.read(&out, &mut [0.0])).unwrap_err();
    assert_eq!(error.code(), "device");
    assert!(error.to_string().contains("was lost"), "{error}");
}
