//! The kernels against plain loops, on the adapter as it is and as a meagre one.

use fastrand::Rng;
use tritpack_kernels::Layout;
use tritpack_kernels::exact::unit_tensor;
use tritpack_kernels::wgpu::{
    Adapter, Attention, Branch, Experts, Finish, Gpu, Heads, Input, KvCache, Likeliest, Limits,
    Matrix, Norm, Routing, Stack, Stretch, Workspace,
};
use tritpack_ternary::{
    Activations, Attention as Spec, Band, Encoding, Extent, Nonlinearity, Pairing, Progress, Rope,
    RopeScaling, Shape, Survey, Tensor, views,
};

const LAYOUTS: [Layout; 2] = [Layout::TwoBit, Layout::Bitcos];
const EPSILON: f32 = 1e-5;

/// Without subgroups, and with limits so low that matrices and dispatches are split.
fn meagre() -> Gpu {
    let limits = Limits {
        uses_subgroups: false,
        binding_bytes: 256 << 10,
        workgroup_threads: 256,
        workgroup_bytes: 16 << 10,
        work: 1 << 20,
    };
    Gpu::with_limits(Adapter::chosen().unwrap(), limits).unwrap()
}

fn gpus() -> [Gpu; 2] {
    [Gpu::open().unwrap(), meagre()]
}

fn floats(random: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.f32() * 2.0 - 1.0).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn times(weights: &[f32], input: &[f32]) -> Vec<f32> {
    weights.chunks(input.len()).map(|row| dot(row, input)).collect()
}

fn normed(row: &[f32], weights: &[f32]) -> Vec<f32> {
    let gain = (dot(row, row) / row.len() as f32 + EPSILON).sqrt().recip();
    row.iter().zip(weights).map(|(value, weight)| value * gain * weight).collect()
}

/// Each error must be within `tolerance` of the expected values' root mean square.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, case: impl std::fmt::Debug) {
    let limit = tolerance * (dot(expected, expected) / expected.len() as f32).sqrt();
    assert_eq!(found.len(), expected.len());
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= limit, "{case:?}: {at} is {found}, not {expected}");
    }
}

/// `scale` is asked for each `group` columns.
fn ternary(random: &mut Rng, shape: &[usize], group: usize, scale: fn(&mut Rng) -> f32) -> Tensor {
    let shape = Shape::of(shape).unwrap();
    let zeros = random.f64() * 0.9;
    let mut band = Band::new(shape.columns());
    (0..shape.rows()).for_each(|_| band.push_random(random, zeros, group, scale).unwrap());
    Tensor::from_trits("w", shape, band)
}

/// Two tensors are a gate and what it gates.
fn load(gpu: &Gpu, tensors: &[&Tensor], layout: Layout) -> Matrix {
    let progress = Progress::default();
    let survey = |own: &&Tensor| own.is_ternary().then(|| Survey::of(own, &progress).unwrap());
    let surveys: Vec<_> = tensors.iter().map(survey).collect();
    let parts: Vec<_> = tensors.iter().copied().zip(surveys.iter().map(Option::as_ref)).collect();
    let stack = Stack { parts: &parts, is_gated: parts.len() == 2 };
    Matrix::load(gpu, stack, layout, &progress).unwrap()
}

fn project(gpu: &Gpu, matrix: &Matrix, values: &[f32], grouping: Activations) -> Vec<f32> {
    let rows = values.len() / matrix.columns();
    let count = rows * matrix.outputs();
    let mut out = gpu.upload(&vec![f32::NAN; count]).unwrap();
    let input = Input { values: &gpu.upload(values).unwrap(), rows, norm: None };
    let branch = Branch { transform: None, matrix };
    let mut space = Workspace::new(gpu, grouping).unwrap();
    space.project(&[branch], input, Finish::Store(1.0), &mut out).unwrap();
    out.read(count).unwrap()
}

/// The scales are whole numbers, and rounding leaves `activations` as they are because each 128 of
/// them reach 127. So the products must be the plain integer sums.
fn assert_exact(gpu: &Gpu, tensor: &Tensor, activations: &[f32], grouping: Activations) {
    let weights = tensor.values().unwrap();
    let tokens = activations.chunks(tensor.shape.columns());
    let expected: Vec<f32> = tokens.clone().flat_map(|token| times(&weights, token)).collect();
    for layout in LAYOUTS {
        let found = project(gpu, &load(gpu, &[tensor], layout), activations, grouping);
        assert_close(&found, &expected, 0.0, (&tensor.shape, tokens.len(), layout));
    }
}

fn assert_exact_for_random(gpu: &Gpu, [tokens, rows, columns]: [usize; 3], group: usize) {
    let mut random = Rng::with_seed((rows * columns + group) as u64);
    let tensor = ternary(&mut random, &[rows, columns], group, |own| f32::from(own.u8(1..4)));
    let value = |at: usize| match (at % columns).is_multiple_of(128) {
        true => 127.0,
        false => f32::from(random.i8(-127..)),
    };
    let activations: Vec<f32> = (0..tokens * columns).map(value).collect();
    let grouping = if group == columns { Activations::Token } else { Activations::Group128 };
    assert_exact(gpu, &tensor, &activations, grouping);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn sums_are_exact_over_ragged_shapes_and_scale_grids() {
    for gpu in gpus() {
        for columns in [1, 3, 31, 33, 60, 128, 255, 256, 257, 1020] {
            for group in [columns, 128, 256, 32, 50].into_iter().filter(|&own| own <= columns) {
                for (tokens, rows) in [(1, 1), (1, 15), (1, 300), (13, 17), (40, 273)] {
                    assert_exact_for_random(&gpu, [tokens, rows, columns], group);
                }
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn sums_are_exact_for_tall_and_wide_matrices_and_small_batches() {
    let [gpu, meagre] = gpus();
    // Several teams in a workgroup, several turns of rounding, and rows too long to round there.
    for [rows, columns] in [[40_001, 132], [20_001, 2052], [70, 6912], [19, 12_288], [19, 50_000]] {
        assert_exact_for_random(&gpu, [1, rows, columns], 128);
    }
    assert_exact_for_random(&meagre, [1, 4001, 6912], 6912);
    assert_exact_for_random(&meagre, [2, 4001, 900], 128);
    assert_exact_for_random(&meagre, [3, 33, 20], 1);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn sums_are_exact_for_all_zeros_no_zeros_and_extreme_activations() {
    const COLUMNS: usize = 1000;
    let gpu = Gpu::open().unwrap();
    for trit in [-1, 0, 1] {
        let tensor = unit_tensor(&[trit; 17 * COLUMNS], COLUMNS).unwrap();
        for (activation, tokens) in [(-127.0, 1), (127.0, 1), (0.0, 1), (-127.0, 9), (127.0, 9)] {
            assert_exact(&gpu, &tensor, &vec![activation; tokens * COLUMNS], Activations::Token);
        }
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn dense_products_match_the_decoded_weights_of_every_type() {
    const ROWS: usize = 403;
    let gpu = meagre();
    let mut random = Rng::with_seed(3);
    let mut tensors = Vec::new();
    for encoding in [Encoding::F32, Encoding::F16, Encoding::BF16, Encoding::Q8_0] {
        let shape = Shape::of(&[ROWS, if encoding.block == 1 { 601 } else { 768 }]).unwrap();
        let values = floats(&mut random, shape.weights() as usize);
        tensors.push(views::encode(&Tensor::from_values("w", shape, &values), encoding).unwrap());
    }
    // Bytes from 0x10 to 0x3f make finite scales wherever a block type keeps them.
    for encoding in (0..400).filter_map(Encoding::from_id) {
        if encoding.block > 1 && encoding.check_decodable().is_ok() && encoding.name != "MXFP4" {
            let bytes = (0..ROWS * encoding.bytes(768)).map(|_| random.u8(0x10..0x40));
            let bytes = Extent::whole(Vec::from_iter(bytes));
            tensors.push(Tensor::dense("w", Shape::of(&[ROWS, 768]).unwrap(), encoding, bytes));
        }
    }
    for tensor in &tensors {
        let matrix = load(&gpu, &[tensor], Layout::TwoBit);
        let weights = tensor.values().unwrap();
        let values = floats(&mut random, 2 * matrix.columns());
        let tokens = values.chunks(matrix.columns());
        let expected: Vec<f32> = tokens.flat_map(|token| times(&weights, token)).collect();
        let found = project(&gpu, &matrix, &values, Activations::Token);
        // Only the error of summing in f32 is left.
        assert_close(&found, &expected, 1e-5, tensor.encoding());
    }
}

fn weighted_by_softmax(scores: &[f32], values: impl Iterator<Item = Vec<f32>>) -> Vec<f32> {
    let total: f32 = scores.iter().map(|score| score.exp()).sum();
    let mut sums = Vec::new();
    for (score, value) in scores.iter().zip(values) {
        sums.resize(value.len(), 0.0);
        sums.iter_mut().zip(value).for_each(|(sum, own)| *sum += own * score.exp() / total);
    }
    sums
}

/// The stand-ins test the biases, norms and rope. They are too short to need several spans.
#[test]
#[ignore = "needs a GPU or lavapipe"]
fn attention_over_several_spans_matches_a_plain_softmax() {
    const TOKENS: usize = 600;
    let [gpu, meagre] = gpus();
    let mut random = Rng::with_seed(4);
    for (gpu, size, window) in [(&gpu, 128, None), (&gpu, 512, Some(37)), (&meagre, 18, Some(300))]
    {
        let rope = Rope {
            width: 0,
            pairing: Pairing::Halves,
            base: 1e4,
            scaling: RopeScaling::None,
            has_divisors: false,
        };
        let spec = Spec {
            heads: 2,
            kv_heads: 1,
            head_size: size,
            rope,
            window,
            biases: false,
            head_norms: false,
            sub_norm: false,
            gated: false,
        };
        let projected = floats(&mut random, TOKENS * spec.projected());
        let head = |token: usize, head: usize| &projected[(4 * token + head) * size..][..size];
        let expected = |token: usize, query: usize| {
            let seen = window.map_or(0, |window| (token + 1).saturating_sub(window))..=token;
            let score = |other| dot(head(token, query), head(other, 2)) / (size as f32).sqrt();
            let scores: Vec<f32> = seen.clone().map(score).collect();
            weighted_by_softmax(&scores, seen.map(|other| head(other, 3).to_vec()))
        };

        let turns = &gpu.buffer(0).unwrap();
        let heads = Heads {
            layer: 0,
            spec: &spec,
            biases: None,
            norms: None,
            epsilon: 0.0,
            turns,
            faults: &gpu.buffer(2).unwrap(),
        };
        let cache = KvCache::new(gpu, &spec, TOKENS).unwrap();
        let mut attention = Attention::new(gpu).unwrap();
        let mut out = gpu.buffer(0).unwrap();
        for tokens in [0..1, 1..2, 2..200, 200..201, 201..512, 512..513, 513..599, 599..600] {
            let rows = &projected[tokens.start * spec.projected()..tokens.end * spec.projected()];
            let stretch = Stretch { rows: 0..tokens.len(), position: tokens.start };
            let input = gpu.upload(rows).unwrap();
            attention.attend(&heads, &[(stretch, &cache)], &input, &mut out).unwrap();
            let both = |token| [expected(token, 0), expected(token, 1)].concat();
            let expected: Vec<f32> = tokens.clone().flat_map(both).collect();
            // Keys and values are F16, which errs by up to 2^-11.
            assert_close(&out.read(expected.len()).unwrap(), &expected, 5e-3, (size, tokens));
        }
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn tokens_go_through_their_own_experts_wherever_those_are_split() {
    const COUNT: usize = 37;
    const WIDTH: usize = 200;
    const HIDDEN: usize = 140;
    const USED: usize = 3;
    let gpu = meagre();
    let mut random = Rng::with_seed(5);
    let scoring = floats(&mut random, COUNT * WIDTH);
    let router = Tensor::from_values("r", Shape::of(&[COUNT, WIDTH]).unwrap(), &scoring);
    let shapes = [[COUNT, HIDDEN, WIDTH], [COUNT, HIDDEN, WIDTH], [COUNT, WIDTH, HIDDEN]];
    let tensors = shapes.map(|shape| ternary(&mut random, &shape, 128, |own| own.f32() / 4.0));
    let weights = tensors.each_ref().map(|tensor| tensor.values().unwrap());
    let norm = floats(&mut random, WIDTH);
    let answer = |expert: usize, input: &[f32]| {
        let [gate, up, down] =
            weights.each_ref().map(|all| all.chunks(HIDDEN * WIDTH).nth(expert).unwrap());
        let pairs = times(gate, input).into_iter().zip(times(up, input));
        times(down, &pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect::<Vec<_>>())
    };
    let expected = |row: &[f32]| {
        let input = normed(row, &norm);
        let mut ranking: Vec<(f32, usize)> = times(&scoring, &input).into_iter().zip(0..).collect();
        ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (scores, chosen): (Vec<_>, Vec<_>) = ranking[..USED].iter().copied().unzip();
        let sums = weighted_by_softmax(&scores, chosen.iter().map(|&own| answer(own, &input)));
        row.iter().zip(sums).map(|(value, sum)| value + 2.0 * sum).collect::<Vec<_>>()
    };
    for layout in LAYOUTS {
        let gated = load(&gpu, &[&tensors[0], &tensors[1]], layout);
        let experts = Experts {
            norm: Norm { weights: &gpu.upload(&norm).unwrap(), epsilon: EPSILON },
            router: &load(&gpu, &[&router], layout),
            gated: Branch { transform: None, matrix: &gated },
            down: Branch { transform: None, matrix: &load(&gpu, &[&tensors[2]], layout) },
            used: USED,
            gate: Nonlinearity::Silu,
            factor: 2.0,
        };
        let mut space = Workspace::new(&gpu, Activations::Group128).unwrap();
        let mut routing = Routing::new(&gpu).unwrap();
        for tokens in [1, 5, 100] {
            let values = floats(&mut random, tokens * WIDTH);
            let mut residual = gpu.upload(&values).unwrap();
            routing.mix(&mut space, &experts, tokens, &mut residual).unwrap();
            let expected: Vec<f32> = values.chunks(WIDTH).flat_map(expected).collect();
            // Two roundings to int8 err by about 2%; a wrong expert errs by 100%.
            assert_close(&residual.read(values.len()).unwrap(), &expected, 0.2, (tokens, layout));
        }
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn the_likeliest_token_is_the_first_of_the_largest_and_a_nan_is_seen() {
    for gpu in gpus() {
        let mut likeliest = Likeliest::new(&gpu).unwrap();
        let mut logits = vec![-3.0; 5000];
        let mut find_after = |token: usize, logit: f32| {
            logits[token] = logit;
            let read = |buffer: &_, bytes: &mut [u8]| gpu.read(&mut [(buffer, bytes)]);
            likeliest.find(&gpu.upload(&logits).unwrap(), 1, logits.len(), read).unwrap()[0]
        };
        assert_eq!(find_after(4999, -2.0), (4999, -2.0));
        assert_eq!(find_after(70, -2.0), (70, -2.0));
        assert_eq!(find_after(3000, 0.5), (3000, 0.5));
        assert!(find_after(9, f32::NAN).1.is_nan());
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_buffer_too_large_and_a_lost_device_are_errors() {
    let gpu = Gpu::open().unwrap();
    assert_eq!(gpu.buffer(1 << 40).err().unwrap().code(), "device_memory");
    let matrix = load(&gpu, &[&unit_tensor(&[1; 4], 4).unwrap()], Layout::TwoBit);
    assert_eq!(project(&gpu, &matrix, &[127.0; 4], Activations::Token), [508.0]);

    let values = gpu.upload(&[1.0_f32; 4]).unwrap();
    let mut out = gpu.buffer(1).unwrap();
    let mut space = Workspace::new(&gpu, Activations::Group128).unwrap();
    gpu.lose();
    let input = Input { values: &values, rows: 1, norm: None };
    let branch = Branch { transform: None, matrix: &matrix };
    let queued = space.project(&[branch], input, Finish::Store(1.0), &mut out);
    let error = queued.and_then(|()| out.read::<f32>(1)).unwrap_err();
    assert_eq!(error.code(), "device");
    assert!(error.to_string().contains("was lost"), "{error}");
}
