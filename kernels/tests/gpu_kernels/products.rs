//! Products with every kind of matrix.

use fastrand::Rng;
use tritpack_kernels::ComputeLayout;
use tritpack_kernels::exact::unit_tensor;
use tritpack_kernels::gpu::Finish;
use tritpack_ternary::{Activations, Encoding, Extent, Nonlinearity, Shape, Tensor, views};

use crate::support::{
    Device, GROUPINGS, LAYOUTS, Product, assert_close, dense, embed, floats, load, normed, ternary,
    times,
};

fn rounded(row: &[f32], grouping: Activations) -> Vec<f32> {
    let groups = row.chunks(if grouping == Activations::Token { row.len() } else { 128 });
    let round = |group: &[f32]| {
        let factor = 127.0 / group.iter().fold(1e-5, |max, value| value.abs().max(max));
        group.iter().map(|value| (value * factor).round_ties_even() / factor).collect::<Vec<_>>()
    };
    groups.flat_map(round).collect()
}

pub fn plain_products(tensors: &[&Tensor], inputs: impl Iterator<Item = Vec<f32>>) -> Vec<f32> {
    let weights: Vec<f32> = tensors.iter().flat_map(|tensor| tensor.values().unwrap()).collect();
    inputs.flat_map(|input| times(&weights, &input)).collect()
}

/// A tensor with a whole scale for each `group` columns, and activations that rounding leaves as
/// they are, because each 128 of them reach 127.
pub fn whole_operands([tokens, rows, columns]: [usize; 3], group: usize) -> (Tensor, Vec<f32>) {
    let mut random = Rng::with_seed((rows * columns + group) as u64);
    // Larger scales would take the sums of the longest rows past the integers that f32 holds.
    let scale: fn(&mut Rng) -> f32 =
        if columns > 1 << 16 { |_| 1.0 } else { |own| f32::from(own.u8(1..4)) };
    let tensor = ternary(&mut random, &[rows, columns], group, scale);
    let value = |at: usize| match (at % columns).is_multiple_of(128) {
        true => 127.0,
        false => f32::from(random.i8(-127..)),
    };
    (tensor, (0..tokens * columns).map(value).collect())
}

/// The products of such operands must be the plain integer sums.
pub fn assert_exact(
    device: &impl Device,
    groupings: &[Activations],
    (tensor, activations): (Tensor, Vec<f32>),
) {
    let tokens = activations.chunks(tensor.shape.columns()).map(<[f32]>::to_vec);
    let expected = plain_products(&[&tensor], tokens);
    let product = Product::plain(&tensor, &activations);
    for &grouping in groupings {
        let mut gpu = device.with(grouping);
        for layout in LAYOUTS {
            let matrix = load(&gpu, &[&tensor], false, layout);
            let case = (&tensor.shape, product.tokens, layout, grouping);
            assert_close(&product.run(&mut gpu, &matrix), &expected, 0.0, case);
        }
    }
}

pub fn all_zeros_no_zeros_and_extreme_activations(device: &impl Device) {
    const COLUMNS: usize = 2100;
    for trit in [-1, 0, 1] {
        let tensor = unit_tensor(&[trit; 17 * COLUMNS], COLUMNS).unwrap();
        for (activation, tokens) in [(-127.0, 1), (127.0, 1), (0.0, 1), (-127.0, 9), (127.0, 9)] {
            assert_exact(device, &GROUPINGS, (tensor.clone(), vec![activation; tokens * COLUMNS]));
        }
    }
}

/// Each of `widths` is the columns, and how many of them share a scale in each of two tensors.
pub fn stacked_projections(device: &impl Device, widths: &[(usize, [usize; 2])]) {
    const ROWS: usize = 43;
    let mut random = Rng::with_seed(2);
    for &(columns, groups) in widths {
        let [a, b] = groups
            .map(|group| ternary(&mut random, &[ROWS, columns], group, |r| (r.f32() + 0.5) / 32.0));
        let norm = floats(&mut random, columns);
        for (tokens, grouping) in [1, 70].into_iter().flat_map(|t| GROUPINGS.map(|g| (t, g))) {
            let mut gpu = device.with(grouping);
            let values = floats(&mut random, tokens * columns);
            let rows = values.chunks(columns).map(|row| rounded(&normed(row, &norm), grouping));
            let sums = plain_products(&[&a, &b], rows);
            let gated = |gate: fn(f32) -> f32| {
                let pairs = sums.chunks(2 * ROWS).flat_map(|row| row.iter().zip(&row[ROWS..]));
                pairs.map(|(&first, second)| gate(first) * second).collect()
            };
            let cases: [(Finish, Vec<f32>); 4] = [
                (Finish::Store(0.5), sums.iter().map(|sum| sum * 0.5).collect()),
                (Finish::Add(3.0), sums.iter().map(|sum| 1.0 + sum * 3.0).collect()),
                (Finish::Gate(Nonlinearity::Silu), gated(|x| x / (1.0 + (-x).exp()))),
                (Finish::Gate(Nonlinearity::SquaredRelu), gated(|x| x.max(0.0).powi(2))),
            ];
            for (finish, expected) in cases {
                let is_gated = matches!(finish, Finish::Gate(_));
                let outputs = expected.len() / tokens;
                let product =
                    Product { tokens, outputs, values: &values, norm: Some(&norm), finish };
                let matrices = LAYOUTS.map(|layout| load(&gpu, &[&a, &b], is_gated, layout));
                let [found, other] = matrices.map(|matrix| product.run(&mut gpu, &matrix));
                assert_eq!(found, other, "the layouts differ");
                // A tie may round the other way, and a squared gate magnifies that.
                assert_close(&found, &expected, 0.05, (columns, tokens, grouping, finish));
            }
        }
    }
}

/// Products and embeddings must match the decoded weights.
pub fn every_type(device: &impl Device, rows: usize, batch: usize) {
    let mut random = Rng::with_seed(3);
    let mut tensors = Vec::new();
    // Rows of floats have kernels of their own if they are whole fours.
    let floating = [Encoding::F32, Encoding::F16, Encoding::BF16];
    let floating = floating.into_iter().flat_map(|own| [(own, 601), (own, 772)]);
    for (encoding, columns) in floating.chain([(Encoding::Q8_0, 768), (Encoding::Q6_K, 768)]) {
        let tensor = dense(&[rows, columns], &floats(&mut random, rows * columns));
        tensors.push(views::encode(&tensor, encoding).unwrap());
    }
    tensors.extend(
        [601, 128, 50].map(|group| ternary(&mut random, &[rows, 601], group, |r| r.f32() + 0.5)),
    );
    let mut push_blocks = |encoding, bytes: Vec<u8>| {
        let shape = Shape::of(&[rows, 768]).unwrap();
        tensors.push(Tensor::dense("w", shape, encoding, Extent::whole(bytes)));
    };
    // Nothing here writes Q4_K, but any bytes are a block once its two scales are finite.
    let mut bytes: Vec<u8> = (0..rows * 3 * 144).map(|_| random.u8(..)).collect();
    bytes.chunks_mut(144).for_each(|block| (block[1], block[3]) = (0x14, 0x20));
    push_blocks(Encoding::Q4_K, bytes);
    // Bytes from 0x10 to 0x3f make finite scales wherever a block type keeps them.
    for encoding in (0..400).filter_map(Encoding::from_id) {
        if encoding.block > 1 && encoding.check_decodable().is_ok() && encoding.name != "MXFP4" {
            let bytes = (0..rows * encoding.bytes(768)).map(|_| random.u8(0x10..0x40));
            push_blocks(encoding, bytes.collect());
        }
    }

    let mut gpu = device.with(Activations::Token);
    for tensor in &tensors {
        let columns = tensor.shape.columns();
        let found = embed(&mut gpu, tensor, None, &Vec::from_iter(0..83), &[]);
        assert_close(&found, &tensor.values().unwrap()[..found.len()], 1e-6, tensor.encoding());
        let matrix = load(&gpu, &[tensor], false, ComputeLayout::TwoBit);
        for tokens in [1, batch].into_iter().filter(|_| !tensor.is_ternary()) {
            let values = floats(&mut random, tokens * columns);
            let norm = floats(&mut random, columns);
            let inputs = values.chunks(columns).map(|row| normed(row, &norm));
            let expected = plain_products(&[tensor], inputs);
            let product = Product { norm: Some(&norm), ..Product::plain(tensor, &values) };
            // Only the error of summing in f32 is left, and tensor cores round that towards zero.
            assert_close(
                &product.run(&mut gpu, &matrix),
                &expected,
                if tokens > 8 { 4e-5 } else { 1e-5 },
                (tensor.encoding(), tokens),
            );
        }
    }
    let mixed = [&tensors[2], &tensors[9]];
    let values = floats(&mut random, 601);
    let matrix = load(&gpu, &mixed, false, ComputeLayout::Bitcos);
    let product = Product { outputs: 2 * rows, ..Product::plain(mixed[0], &values) };
    let expected = plain_products(&mixed, std::iter::once(values.clone()));
    assert_close(&product.run(&mut gpu, &matrix), &expected, 1e-5, "mixed types");
}
