//! CUDA kernels that take over work of their neighbours.

use fastrand::Rng;
use tritpack_kernels::ComputeLayout;
use tritpack_kernels::gpu::cuda::{Cuda, Handle};
use tritpack_kernels::gpu::{
    Branch, Chunk, Finish, Gpu, Heads, Input, LayerState, Mirrored, MixerIo, Norm, RopeTable,
    Rotation, Transform,
};
use tritpack_ternary::{Activations, Attention, Nonlinearity, Pairing, Rope, RopeScaling};

use crate::support::{Device, EPSILON, dense, download, embed, floats, load, ternary};

/// A read between two steps keeps their kernels apart.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_a_layer_has_the_same_bits_with_and_without_reads_between_its_steps() {
    const WIDTH: usize = 2048;
    let mut random = Rng::with_seed(3);
    let mut gpu = Handle::open().unwrap().with(Activations::Group128);
    for (tokens, head_size, gated) in [(9, 128, false), (64, 256, true), (70, 64, false)] {
        let rope = Rope {
            width: 64,
            pairing: Pairing::Halves,
            base: 1e4,
            scaling: RopeScaling::None,
            has_divisors: false,
        };
        let spec = Attention {
            heads: WIDTH / head_size,
            kv_heads: 2,
            head_size,
            rope,
            window: None,
            biases: false,
            head_norms: false,
            sub_norm: false,
            gated,
        };
        let tensors = [spec.projected(), WIDTH, WIDTH, WIDTH]
            .map(|rows| ternary(&mut random, &[rows, WIDTH], 128, |own| (own.f32() + 0.5) / 32.0));
        let [first, square, gate, up] = tensors.each_ref();
        let [first, square, gate] = [&[first][..], &[square], &[gate, up]]
            .map(|stack| load(&gpu, stack, stack.len() == 2, ComputeLayout::TwoBit));
        let weights = gpu.upload(&floats(&mut random, WIDTH)).unwrap();
        let norm = Some(Norm { weights: &weights, epsilon: EPSILON });
        let signs = Vec::from_iter(floats(&mut random, WIDTH).into_iter().map(f32::signum));
        let signs = Mirrored::new(&gpu, &signs).unwrap();
        let transform = Some(Transform::Rotation(Rotation { signs: &signs, block: 1024 }));
        let frequencies = Mirrored::new(&gpu, &floats(&mut random, 32)).unwrap();
        let ropes = [RopeTable { frequencies, magnitude: 1.0 }];
        let heads =
            Heads { layer: 0, spec: &spec, rope: 0, biases: None, norms: None, epsilon: EPSILON };
        let cache = |_| LayerState::new(&gpu, Cuda::cache_shape(&spec, 2)).unwrap();
        let caches = Vec::from_iter((0..tokens).map(cache));
        let values = floats(&mut random, 2 * tokens * WIDTH);
        let [mut projected, mut mixed, mut hidden] = [(); 3].map(|()| gpu.upload(&[]).unwrap());

        let mut layer = |position: usize, reads: bool| {
            let pause = |gpu: &Cuda| reads.then(|| gpu.read(&weights, &mut [0.0]).unwrap());
            let chunk = |row| Chunk { rows: row..row + 1, position, ropes: &ropes };
            let sequences = &Vec::from_iter((0..tokens).map(chunk).zip(&caches));
            embed(&mut gpu, &dense(&[1, 1], &[0.0]), None, &vec![0; tokens], &[]);
            let mut residual = gpu.upload(&values[position * tokens * WIDTH..]).unwrap();
            let input = Input::new(&residual, tokens, norm);
            gpu.project(&[Branch::plain(&first)], input, Finish::Store(1.0), &mut projected)
                .unwrap();
            pause(&gpu);
            gpu.attend(&heads, MixerIo { sequences, projected: &projected, out: &mut mixed })
                .unwrap();
            pause(&gpu);
            let input = Input::new(&mixed, tokens, None);
            gpu.project(&[Branch::plain(&square)], input, Finish::Add(0.7), &mut residual).unwrap();
            pause(&gpu);
            let (input, finish) =
                (Input::new(&residual, tokens, norm), Finish::Gate(Nonlinearity::Silu));
            gpu.project(&[Branch { transform, matrix: &gate }], input, finish, &mut hidden)
                .unwrap();
            pause(&gpu);
            let input = Input::new(&hidden, tokens, None);
            gpu.project(&[Branch::plain(&square)], input, Finish::Add(1.0), &mut residual).unwrap();
            download(&gpu, &residual, tokens * WIDTH)
        };
        // The first run also makes the buffers, which is a pause too.
        layer(0, false);
        assert!(layer(1, false) == layer(1, true), "{tokens} tokens");
    }
}
