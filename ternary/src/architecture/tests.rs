use super::*;
use crate::Shape;

fn example(family: &'static Family) -> Architecture {
    let routing = family.has_experts.then_some(Routing { count: 4, used: 2 });
    let layer = LayerParameters { heads: 2, kv_heads: 1, hidden: 5, window: None, routing };
    let parameters = Hyperparameters {
        context: 9,
        width: 3,
        vocabulary: 7,
        head_size: 4,
        norm_epsilon: 1e-6,
        rope: Rope {
            pairing: Pairing::Halves,
            base: 1e4,
            scaling: RopeScaling::None,
            has_divisors: true,
        },
        multipliers: Multipliers::ONE,
        tied: false,
        layers: vec![layer],
    };
    Architecture::new(family, &parameters).unwrap()
}

#[test]
fn every_tensor_of_every_family_is_found_again_by_its_checkpoint_name() {
    for &family in Family::ALL {
        let stored = example(family).tensors().into_iter();
        for id in stored.filter(|id| id.slot != Slot::RopeDivisors) {
            let name = id.checkpoint_name(3).unwrap();
            let expert = (id.slot.axes().len() == 3).then_some(3);
            assert_eq!(TensorId::from_checkpoint(&name), Some((id, expert)), "{name}");
        }
    }
}

#[test]
fn biases_and_head_norms_move_with_the_rows_that_rope_pairs() {
    let mut architecture = example(Family::named("llama").unwrap());
    let Mixer::Attention(attention) = &mut architecture.layers[0].mixer;
    attention.biases = true;
    attention.head_norms = true;
    let counting = |id: TensorId| {
        let shape = Shape::of(&architecture.dimensions(id)).unwrap();
        let values: Vec<f32> = (0..shape.weights()).map(|i| i as f32).collect();
        Tensor::from_values(id.to_string(), shape, &values)
    };
    let mut tensors: Vec<Tensor> = architecture.tensors().into_iter().map(counting).collect();
    architecture.reorder_for_gguf(&mut tensors);
    let values = |name: &str| tensors.iter().find(|t| t.name == name).unwrap().values().unwrap();
    assert_eq!(values("blk.0.attn_q.bias"), [0., 2., 1., 3., 4., 6., 5., 7.]);
    assert_eq!(values("blk.0.attn_k.bias"), [0., 2., 1., 3.]);
    assert_eq!(values("blk.0.attn_k_norm.weight"), [0., 2., 1., 3.]);
    assert_eq!(values("blk.0.attn_k.weight")[3..6], [6., 7., 8.]);
    assert_eq!(values("blk.0.attn_v.bias"), [0., 1., 2., 3.]);
    assert_eq!(architecture.attentions().next().unwrap().rope.pairing, Pairing::Adjacent);
}
