//! Architectures and vocabularies through their metadata.

use tritpack_ternary::{
    Architecture, Experts, Extent, Family, Metadata, Multipliers, RopeScaling, SPLITS, Segmenter,
    Shape, Tensor, TokenKind, Value, Vocabulary,
};

use crate::header::{self, Encoded, Header};
use crate::keys::{architecture, vocabulary};

fn through_a_file(write: impl FnOnce(&mut Metadata)) -> Metadata {
    let mut metadata = Metadata::default();
    write(&mut metadata);
    let file = header::encode(&[&Encoded::new(&metadata)], &[]);
    Header::read(&Extent::whole(file)).unwrap().metadata
}

fn tensors(architecture: &Architecture) -> Vec<Tensor> {
    let tensor = |(name, dimensions): (String, Vec<usize>)| {
        Tensor::from_values(name, Shape::of(&dimensions).unwrap(), &[])
    };
    architecture.tensors().into_iter().map(tensor).collect()
}

fn example(family: Family, rope_scaling: RopeScaling) -> Architecture {
    let odd = Multipliers { embedding: 3.0, residual: 0.3, logit_divisor: 7.0 };
    Architecture {
        family,
        layers: 2,
        context: 99,
        width: 20,
        feed_forward: 28,
        heads: 3,
        kv_heads: 1,
        head_size: 8,
        vocabulary: 9,
        norm_epsilon: 1e-6,
        rope_base: 5e5,
        rope_scaling,
        experts: (family == Family::Qwen3Moe).then_some(Experts { count: 4, used: 2 }),
        multipliers: if family == Family::MiniCpm { odd } else { Multipliers::ONE },
    }
}

#[test]
fn every_architecture_survives_a_file() {
    use Family::*;
    for family in [Llama, MiniCpm, Qwen3, Qwen3Moe, BitNet, BitNetB158] {
        for scaling in [
            RopeScaling::None,
            RopeScaling::Linear(2.0),
            RopeScaling::Yarn { factor: 4.0, original_context: 30 },
            RopeScaling::Long { magnitude: 1.1, original_context: 30 },
        ] {
            let expected = example(family, scaling);
            let metadata = through_a_file(|metadata| architecture::write(&expected, metadata));
            assert_eq!(architecture::read(&metadata, &tensors(&expected)).unwrap(), expected);
        }
    }
}

#[test]
fn a_setting_that_we_do_not_compute_is_refused_by_name() {
    let known = example(Family::Llama, RopeScaling::None);
    for (key, value) in [
        ("llama.rope.dimension_count", Value::U32(4)),
        ("llama.attention.value_length", Value::U32(4)),
        ("llama.rope.scaling.type", Value::String("spiral".into())),
        ("llama.rope.scaling.attn_factor", Value::F32(2.0)),
        ("llama.hidden_activation", Value::String("gelu".into())),
    ] {
        let mut metadata = through_a_file(|metadata| architecture::write(&known, metadata));
        metadata.set(key, value);
        let error = architecture::read(&metadata, &tensors(&known)).unwrap_err();
        assert!(
            error.code() == "unsupported_setting" && error.to_string().contains(key),
            "{error}"
        );
    }
}

fn words(segmenter: Segmenter, full: bool) -> Vocabulary {
    let ids = |ids: &[u32]| if full { ids.to_vec() } else { Vec::new() };
    let templates = [("tools", "T"), ("default", "<|im_end|>")].map(|(a, b)| (a.into(), b.into()));
    Vocabulary {
        tokens: ["a", "b", "ab", "<s>", "</s>", "<|im_end|>"].map(String::from).to_vec(),
        kinds: (1..=6).filter_map(TokenKind::from_id).collect(),
        segmenter,
        bos: full.then_some(3),
        stops: ids(&[4, 0, 3, 2, 1]),
        unknown: full.then_some(1),
        padding: full.then_some(2),
        add_bos: full,
        add_eos: full,
        strips: [ids(&[3]), ids(&[4, 5])],
        templates: if full { templates.to_vec() } else { Vec::new() },
    }
}

fn byte_pairs(name: &str, ignore_merges: bool, nfc: bool) -> Segmenter {
    let split = SPLITS.iter().find(|split| split.name == name).unwrap();
    Segmenter::BytePairs { split, merges: vec!["a b".into()], ignore_merges, nfc }
}

#[test]
fn every_vocabulary_survives_a_file() {
    for [a, b, full] in (0..8).map(|bits| [1, 2, 4].map(|bit| bits & bit != 0)) {
        let pieces =
            Segmenter::Pieces { scores: vec![-1.5; 6], space_prefix: a, prefix_after_added: b };
        for segmenter in SPLITS.iter().map(|split| byte_pairs(split.name, a, b)).chain([pieces]) {
            let expected = words(segmenter, full);
            let metadata = through_a_file(|metadata| vocabulary::write(&expected, metadata));
            assert_eq!(vocabulary::read(&metadata, &mut Vec::new()).unwrap(), expected);
        }
    }
}

#[test]
fn the_engines_name_alone_says_as_much_as_it_can() {
    for (pre, segmenter) in [
        ("llama-bpe", byte_pairs("llama3", true, false)),
        ("dbrx", byte_pairs("llama3", false, false)),
        ("qwen2", byte_pairs("qwen2", false, true)),
        ("gpt-2", byte_pairs("gpt2", false, false)),
        ("olmo", byte_pairs("gpt2", false, true)),
        ("smollm", byte_pairs("smollm", false, false)),
    ] {
        let words = words(segmenter, true);
        let mut metadata = through_a_file(|metadata| vocabulary::write(&words, metadata));
        assert_eq!(metadata.require::<&str>("tokenizer.ggml.pre").unwrap(), pre);
        metadata.retain(|key| !key.starts_with("tritpack."));
        let read = vocabulary::read(&metadata, &mut Vec::new()).unwrap();
        assert_eq!((read.segmenter, &read.stops[..]), (words.segmenter, &[4, 0, 3, 5][..]));
    }
}

#[test]
fn an_edited_pre_tokenizer_wins_over_our_own_key() {
    let words = words(byte_pairs("falcon3", false, false), false);
    let mut metadata = through_a_file(|metadata| vocabulary::write(&words, metadata));
    metadata.set_text("tokenizer.ggml.pre", "gpt-2");
    let read = vocabulary::read(&metadata, &mut Vec::new()).unwrap();
    assert_eq!(read.segmenter, byte_pairs("gpt2", false, false));
}
