use super::*;
use crate::Shape;

fn example(family: &'static Family) -> Architecture {
    let has_key = |key| family.own.gguf_keys.contains(&key);
    let layer = |kind| LayerParameters {
        kind,
        heads: 2,
        kv_heads: 1,
        hidden: 5,
        window: None,
        routing: has_key("expert_count").then_some(Routing { count: 4, used: 2 }),
        clamp: None,
    };
    let delta_net = has_key("ssm.state_size").then_some(DeltaNet {
        key_heads: 2,
        value_heads: 6,
        key_size: 1,
        value_size: 2,
        taps: 2,
        order: HeadOrder::Grouped,
        output_order: HeadOrder::Grouped,
    });
    let parameters = Hyperparameters {
        context: 9,
        width: 3,
        vocabulary: 7,
        head_size: 4,
        norm_epsilon: 1e-6,
        rope: Rope {
            width: 4,
            pairing: Pairing::Halves,
            base: 1e4,
            scaling: RopeScaling::None,
            has_divisors: true,
        },
        multipliers: Multipliers::ONE,
        tied: false,
        delta_net,
        layers: vec![layer(LayerKind::Sliding), layer(LayerKind::Recurrent)],
    };
    Architecture::new(family, &parameters).unwrap()
}

#[test]
fn every_tensor_of_every_family_is_found_again_by_its_checkpoint_name() {
    for &family in Family::ALL {
        let mut architecture = example(family);
        architecture.add_input_norms(1e-6, |_| true).unwrap();
        let stored = architecture.tensors().into_iter();
        for id in stored.filter(|id| id.slot != Slot::RopeDivisors) {
            let name = id.checkpoint_name(3).unwrap();
            let expert = (id.slot.axes().len() == 3).then_some(3);
            assert_eq!(TensorId::from_checkpoint(family, &name), Some((id, expert)), "{name}");
        }
    }
}

/// Gives a tensor's values in a GGUF, where each tensor counted up from zero in the checkpoint.
fn counted_and_reordered(architecture: &mut Architecture) -> impl Fn(&str) -> Vec<f32> + use<> {
    let counting = |id: TensorId| {
        let shape = Shape::of(&architecture.dimensions(id)).unwrap();
        let values: Vec<f32> = (0..shape.weights()).map(|i| i as f32).collect();
        Tensor::from_values(id.to_string(), shape, &values)
    };
    let mut tensors: Vec<Tensor> = architecture.tensors().into_iter().map(counting).collect();
    architecture.reorder_for_gguf(&mut tensors);
    move |name| tensors.iter().find(|t| t.name == name).unwrap().values().unwrap()
}

#[test]
fn value_heads_are_tiled_in_everything_but_the_columns_of_a_rotated_matrix() {
    let mut plain = example(Family::named("qwen35").unwrap());
    let mut rotated = plain.clone();
    let values = counted_and_reordered(&mut plain);
    assert_eq!(values("blk.1.ssm_a"), [0., 3., 1., 4., 2., 5.]);
    assert_eq!(values("blk.1.ssm_out.weight")[..6], [0., 1., 6., 7., 2., 3.]);
    let first_taps: Vec<f32> = values("blk.1.ssm_conv1d.weight").into_iter().step_by(2).collect();
    assert_eq!(first_taps[..8], [0., 2., 4., 6., 8., 10., 20., 22.]);

    rotated.add_hadamard(4, None, [Slot::DeltaOutput.in_layer(1)].into()).unwrap();
    let values = counted_and_reordered(&mut rotated);
    assert_eq!(values("blk.1.ssm_a"), [0., 3., 1., 4., 2., 5.]);
    assert_eq!(values("blk.1.ssm_out.weight")[..6], [0., 1., 2., 3., 4., 5.]);
    assert_eq!(rotated.layers[1].delta_net().unwrap().output_order, HeadOrder::Grouped);
}

#[test]
fn biases_and_head_norms_move_with_the_rows_that_rope_pairs() {
    let mut architecture = example(Family::named("llama").unwrap());
    let Mixer::Attention(attention) = &mut architecture.layers[0].mixer else { unreachable!() };
    attention.biases = true;
    attention.head_norms = true;
    let values = counted_and_reordered(&mut architecture);
    assert_eq!(values("blk.0.attn_q.bias"), [0., 2., 1., 3., 4., 6., 5., 7.]);
    assert_eq!(values("blk.0.attn_k.bias"), [0., 2., 1., 3.]);
    assert_eq!(values("blk.0.attn_k_norm.weight"), [0., 2., 1., 3.]);
    assert_eq!(values("blk.0.attn_k.weight")[3..6], [6., 7., 8.]);
    assert_eq!(values("blk.0.attn_v.bias"), [0., 1., 2., 3.]);
    assert_eq!(architecture.attentions().next().unwrap().rope.pairing, Pairing::Adjacent);
}
