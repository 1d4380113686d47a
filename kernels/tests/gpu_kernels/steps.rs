//! Attention, experts and the embedding's rotation.

use fastrand::Rng;
use tritpack_kernels::ComputeLayout;
use tritpack_kernels::gpu::{
    Branch, Chunk, ExpertIo, Experts, Gpu, Heads, LayerState, Mirrored, MixerIo, Norm, RopeTable,
    Rotation,
};
use tritpack_ternary::{
    Activations, Attention, Nonlinearity, Pairing, Result, Rope, RopeScaling, Tensor,
};

use crate::support::{
    Device, EPSILON, LAYOUTS, assert_close, dense, dot, download, embed, floats, load, normed,
    ternary, times,
};

/// Against a plain causal softmax. Each case is the size of a head, and the window.
pub fn attention<D: Device>(device: &D, cases: &[(usize, Option<usize>)]) {
    const TOKENS: usize = 700;
    let mut random = Rng::with_seed(4);
    for &(size, window) in cases {
        let pairing = if size % 32 == 0 { Pairing::Halves } else { Pairing::Adjacent };
        // So many heads leave each few spans, which then take several rounds.
        let (queries, keys) = if size == 256 { (48, 2) } else { (4, 2) };
        let width = (queries + 2 * keys) * size;
        let (projected, frequencies) =
            (floats(&mut random, TOKENS * width), floats(&mut random, size / 2));
        let norms = [(); 2].map(|()| floats(&mut random, size));
        let biases = window.map(|_| [queries, keys, keys].map(|n| floats(&mut random, n * size)));
        let all_biases = biases.as_ref().map_or(vec![0.0; width], |biases| biases.concat());
        let head = |token: usize, head: usize| {
            let row = projected[token * width + head * size..][..size].iter();
            let row: Vec<f32> = row.zip(&all_biases[head * size..]).map(|(x, b)| x + b).collect();
            if head >= queries + keys {
                return row;
            }
            let mut row = normed(&row, &norms[usize::from(head >= queries)]);
            for (j, frequency) in frequencies.iter().enumerate() {
                let (a, b) =
                    if pairing == Pairing::Halves { (j, j + size / 2) } else { (2 * j, 2 * j + 1) };
                let (sin, cos) = (token as f32 * frequency).sin_cos();
                (row[a], row[b]) =
                    (1.5 * (row[a] * cos - row[b] * sin), 1.5 * (row[a] * sin + row[b] * cos));
            }
            row
        };
        let cached: Vec<Vec<_>> = (queries..queries + 2 * keys)
            .map(|h| (0..TOKENS).map(|t| head(t, h)).collect())
            .collect();
        let expected = |token: usize, h: usize| {
            let (query, shared) = (head(token, h), h / (queries / keys));
            let weight = |key: &Vec<f32>| (dot(&query, key) / (size as f32).sqrt()).exp();
            let oldest = window.map_or(0, |window| (token + 1).saturating_sub(window));
            let weights: Vec<f32> = cached[shared][oldest..=token].iter().map(weight).collect();
            let (values, total) = (&cached[keys + shared][oldest..], weights.iter().sum::<f32>());
            (0..size).map(move |d| {
                weights.iter().zip(values).map(|(w, value)| w * value[d]).sum::<f32>() / total
            })
        };

        let rope = Rope {
            width: size,
            pairing,
            base: 1e4,
            scaling: RopeScaling::None,
            has_divisors: false,
        };
        let spec = Attention {
            heads: queries,
            kv_heads: keys,
            head_size: size,
            rope,
            window,
            biases: biases.is_some(),
            head_norms: true,
            sub_norm: false,
            gated: false,
        };
        let mut gpu = device.with(Activations::Token);
        let upload = |values: &Vec<f32>| gpu.upload(values).unwrap();
        let biases = biases.as_ref().map(|biases| biases.each_ref().map(upload));
        let norms = norms.each_ref().map(upload);
        let heads = Heads {
            layer: 1,
            spec: &spec,
            rope: 0,
            biases: biases.as_ref(),
            norms: Some(&norms),
            epsilon: EPSILON,
        };
        let ropes =
            [RopeTable { frequencies: Mirrored::new(&gpu, &frequencies).unwrap(), magnitude: 1.5 }];
        let cache = LayerState::new(&gpu, D::Gpu::cache_shape(&spec, TOKENS)).unwrap();
        let mut out = gpu.upload(&[]).unwrap();
        for tokens in
            [0..1, 1..2, 2..72, 72..73, 73..417, 417..418, 418..697, 697..698, 698..699, 699..700]
        {
            let chunk = || Chunk { rows: 0..tokens.len(), position: tokens.start, ropes: &ropes };
            embed(&mut gpu, &dense(&[1, 1], &[0.0]), None, &vec![0; tokens.len()], &[chunk()]);
            let input = gpu.upload(&projected[tokens.start * width..tokens.end * width]).unwrap();
            let sequences = &[(chunk(), &cache)];
            gpu.attend(&heads, MixerIo { sequences, projected: &input, out: &mut out }).unwrap();
            let found = download(&gpu, &out, tokens.len() * queries * size);
            // The plain sums are slow, so of many tokens only some are checked, from the last on.
            for (token, found) in tokens.zip(found.chunks(queries * size)).rev().step_by(13) {
                let expected: Vec<f32> = (0..queries).flat_map(|h| expected(token, h)).collect();
                // Queries, keys, values and weights are F16, which errs by up to 2^-11 each.
                assert_close(found, &expected, 1e-2, (size, window, token));
            }
        }

        // Single tokens of many sequences, for which the one cache stands in. Each writes to it
        // what it holds already.
        for count in [9, 40] {
            let tokens: Vec<usize> = (0..count).map(|row| row * row * 7 / 16).collect();
            let chunk = |(row, &position)| Chunk { rows: row..row + 1, position, ropes: &ropes };
            let chunks = || tokens.iter().enumerate().map(chunk);
            embed(
                &mut gpu,
                &dense(&[1, 1], &[0.0]),
                None,
                &vec![0; count],
                &Vec::from_iter(chunks()),
            );
            let rows = tokens.iter().flat_map(|token| &projected[token * width..][..width]);
            let input = gpu.upload(&Vec::from_iter(rows.copied())).unwrap();
            let sequences = &Vec::from_iter(chunks().map(|chunk| (chunk, &cache)));
            gpu.attend(&heads, MixerIo { sequences, projected: &input, out: &mut out }).unwrap();
            let found = download(&gpu, &out, count * queries * size);
            for (&token, found) in tokens.iter().zip(found.chunks(queries * size)) {
                let expected: Vec<f32> = (0..queries).flat_map(|h| expected(token, h)).collect();
                assert_close(found, &expected, 1e-2, (size, window, count, token));
            }
        }
    }
}

/// A layer of experts with SiLU gates, whose weighted sum is doubled.
pub struct Mixture<G: Gpu> {
    norm: G::Buffer,
    /// The router, the gates with their inputs, and the down projections.
    matrices: [G::Matrix; 3],
    used: usize,
    /// The scores, the choices and the insides that the last mixing left.
    pub outputs: [G::Buffer; 3],
}

impl<G: Gpu> Mixture<G> {
    pub fn load(
        gpu: &G,
        norm: &[f32],
        router: &Tensor,
        [gate, up, down]: &[Tensor; 3],
        used: usize,
        layout: ComputeLayout,
    ) -> Self {
        let stacks: [&[&Tensor]; 3] = [&[router], &[gate, up], &[down]];
        Self {
            norm: gpu.upload(norm).unwrap(),
            matrices: stacks.map(|tensors| load(gpu, tensors, tensors.len() == 2, layout)),
            used,
            outputs: [(); 3].map(|()| gpu.upload(&[]).unwrap()),
        }
    }

    /// The residual stream after the layer.
    pub fn mix(&mut self, gpu: &mut G, tokens: usize, values: &[f32]) -> Result<Vec<f32>> {
        let [router, gated, down] = &self.matrices;
        let experts = Experts {
            norm: Norm { weights: &self.norm, epsilon: EPSILON },
            router,
            gated: Branch::plain(gated),
            down: Branch::plain(down),
            used: self.used,
            gate: Nonlinearity::Silu,
            factor: 2.0,
        };
        let [scores, choices, hidden] = &mut self.outputs;
        let mut residual = gpu.upload(values)?;
        gpu.mix_experts(
            &experts,
            ExpertIo { tokens, residual: &mut residual, scores, choices, hidden },
        )?;
        Ok(download(gpu, &residual, values.len()))
    }
}

/// Tokens must go through their own experts, in batches of each of these sizes.
pub fn experts(device: &impl Device, batches: [usize; 3]) {
    const COUNT: usize = 37;
    const WIDTH: usize = 200;
    const HIDDEN: usize = 140;
    const USED: usize = 3;
    let mut gpu = device.with(Activations::Group128);
    let mut random = Rng::with_seed(5);
    let scoring = floats(&mut random, COUNT * WIDTH);
    let router = dense(&[COUNT, WIDTH], &scoring);
    let shapes = [[COUNT, HIDDEN, WIDTH], [COUNT, HIDDEN, WIDTH], [COUNT, WIDTH, HIDDEN]];
    let packed = shapes.map(|shape| ternary(&mut random, &shape, 128, |r| (r.f32() + 0.5) / 4.0));
    let weights = packed.each_ref().map(|tensor| tensor.values().unwrap());
    let unpacked = std::array::from_fn(|index| dense(&shapes[index], &weights[index]));
    let norm = floats(&mut random, WIDTH);
    let output_of = |expert: usize, input: &[f32]| {
        let [gate, up, down] =
            weights.each_ref().map(|all| all.chunks(HIDDEN * WIDTH).nth(expert).unwrap());
        let pairs = times(gate, input).into_iter().zip(times(up, input));
        times(down, &pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect::<Vec<_>>())
    };
    let expected = |row: &[f32]| {
        let input = normed(row, &norm);
        let mut ranking: Vec<(f32, usize)> = times(&scoring, &input).into_iter().zip(0..).collect();
        ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
        let total: f32 = ranking[..USED].iter().map(|(score, _)| score.exp()).sum();
        let mut out = row.to_vec();
        for &(score, expert) in &ranking[..USED] {
            let terms = out.iter_mut().zip(output_of(expert, &input));
            terms.for_each(|(out, term)| *out += 2.0 * score.exp() / total * term);
        }
        out
    };
    for (tensors, layout) in [(&packed, LAYOUTS[0]), (&packed, LAYOUTS[1]), (&unpacked, LAYOUTS[0])]
    {
        let mut mixture = Mixture::load(&gpu, &norm, &router, tensors, USED, layout);
        for tokens in batches {
            let values = floats(&mut random, tokens * WIDTH);
            let found = mixture.mix(&mut gpu, tokens, &values).unwrap();
            let expected: Vec<f32> = values.chunks(WIDTH).flat_map(expected).collect();
            // Two roundings to int8 err by about 2%; a wrong expert errs by 100%.
            assert_close(&found, &expected, 0.2, (tokens, layout));
        }
    }
}

/// Against the Hadamard matrix, for blocks of every size.
pub fn rotated_embedding(device: &impl Device) {
    let mut random = Rng::with_seed(9);
    let mut gpu = device.with(Activations::Token);
    for block in (2..=14).map(|power| 1_usize << power) {
        let columns = 3 * block;
        let signs: Vec<f32> = floats(&mut random, columns).into_iter().map(f32::signum).collect();
        let rows = floats(&mut random, 2 * columns);
        let rotation = Rotation { signs: &Mirrored::new(&gpu, &signs).unwrap(), block };
        let found = embed(&mut gpu, &dense(&[2, columns], &rows), Some(rotation), &[0, 1], &[]);
        let expected = |place: usize| {
            let inputs = rows[place / block * block..][..block].iter().enumerate();
            let is_negated = |j: usize| (j & (place % block)).count_ones() % 2 == 1;
            let sum: f32 = inputs.map(|(j, &x)| if is_negated(j) { -x } else { x }).sum();
            sum * signs[place % columns] / (block as f32).sqrt()
        };
        let places = (0..rows.len()).step_by(block / 256 * 2 + 1);
        let (found, expected): (Vec<_>, Vec<_>) = places.map(|i| (found[i], expected(i))).unzip();
        assert_close(&found, &expected, 1e-4, block);
    }
}
