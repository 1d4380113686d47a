//! Architectures and vocabularies through their metadata.

use tritpack_ternary::{
    Architecture, DeltaNet, Extent, Family, HeadOrder, Hyperparameters, LayerKind, LayerParameters,
    Metadata, Multipliers, Rope, RopeScaling, Routing, SPLITS, Segmenter, Shape, Tensor, TokenKind,
    Value, Vocabulary,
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
    let shape = |id| Shape::of(&architecture.dimensions(id)).unwrap();
    let ids = architecture.tensors().into_iter();
    ids.map(|id| Tensor::from_values(id.to_string(), shape(id), &[])).collect()
}

/// A model whose two layers differ in every setting that can.
fn example(family: &'static Family, scaling: RopeScaling) -> Architecture {
    let has_key = |key| family.own.gguf_keys.contains(&key);
    let odd = Multipliers { embedding: 3.0, residual: 0.3, logit_divisor: 7.0 };
    let routing = |used| has_key("expert_count").then_some(Routing { count: 4, used });
    let clamp = |limit| has_key("swiglu_clamp_exp").then_some(limit);
    let delta_net = has_key("ssm.state_size").then_some(DeltaNet {
        key_heads: 2,
        value_heads: 6,
        key_size: 3,
        value_size: 5,
        taps: 4,
        order: HeadOrder::Tiled,
        output_order: HeadOrder::Tiled,
    });
    let parameters = Hyperparameters {
        context: 99,
        width: 20,
        vocabulary: 9,
        head_size: 8,
        norm_epsilon: 1e-6,
        rope: Rope {
            width: if has_key("rope.dimension_count") { 4 } else { 8 },
            pairing: family.gguf_pairing,
            base: 5e5,
            scaling,
            has_divisors: false,
        },
        multipliers: if has_key("logit_scale") { odd } else { Multipliers::ONE },
        tied: true,
        delta_net,
        layers: vec![
            LayerParameters {
                kind: LayerKind::Full,
                clamp: clamp(7.0),
                heads: 3,
                kv_heads: 1,
                hidden: 28,
                window: None,
                routing: routing(2),
            },
            LayerParameters {
                kind: if delta_net.is_some() { LayerKind::Recurrent } else { LayerKind::Sliding },
                clamp: clamp(2.5),
                heads: 4,
                kv_heads: 2,
                hidden: 8,
                window: delta_net.is_none().then_some(5),
                routing: routing(1),
            },
        ],
    };
    Architecture::new(family, &parameters).unwrap()
}

#[test]
fn every_architecture_survives_a_file() {
    for &family in Family::ALL {
        for scaling in [
            RopeScaling::None,
            RopeScaling::Linear(2.0),
            RopeScaling::Yarn { factor: 4.0, original_context: 30 },
            RopeScaling::Long { magnitude: 1.1, original_context: 30 },
        ] {
            let expected = example(family, scaling);
            let metadata = through_a_file(|metadata| architecture::write(&expected, metadata));
            let mut warnings = Vec::new();
            let read =
                architecture::read(&metadata, &mut tensors(&expected), &mut warnings).unwrap();
            assert_eq!((read, warnings), (expected, Vec::new()));
        }
    }
}

/// Reads a Llama's keys with one more, and gives the warnings.
fn read_with(key: &str, value: Value) -> tritpack_ternary::Result<Vec<tritpack_ternary::Warning>> {
    let known = example(Family::named("llama").unwrap(), RopeScaling::None);
    let mut metadata = through_a_file(|metadata| architecture::write(&known, metadata));
    metadata.set(key, value);
    let mut warnings = Vec::new();
    architecture::read(&metadata, &mut tensors(&known), &mut warnings).map(|_| warnings)
}

#[test]
fn a_setting_that_we_do_not_compute_is_refused_by_name() {
    for (key, value) in [
        ("llama.rope.dimension_count", Value::U32(4)),
        ("llama.attention.value_length", Value::U32(4)),
        ("llama.rope.scaling.type", Value::String("spiral".into())),
        ("llama.rope.scaling.attn_factor", Value::F32(2.0)),
        ("llama.hidden_activation", Value::String("gelu".into())),
        ("llama.attention.causal", Value::Bool(false)),
        ("llama.attention.scale", Value::F32(0.05)),
        ("llama.logit_scale", Value::F32(8.0)),
        ("llama.expert_count", Value::U32(8)),
        ("llama.ssm.conv_kernel", Value::U32(4)),
        ("prism.hadamard.version", Value::U32(3)),
    ] {
        let error = read_with(key, value).unwrap_err();
        assert!(
            error.code() == "unsupported_setting" && error.to_string().contains(key),
            "{error}"
        );
    }
}

#[test]
fn a_key_that_was_never_seen_is_warned_of_and_one_that_does_nothing_is_not() {
    for (key, name) in [("llama.attention.twist", "attention.twist"), ("acme.rot", "acme.rot")] {
        let warnings = read_with(key, Value::U32(1)).unwrap();
        assert!(warnings[0].code == "unknown_setting" && warnings[0].message.contains(name));
    }
    for (key, value) in [
        ("llama.expert_count", Value::U32(0)),
        ("llama.logit_scale", Value::F32(1.0)),
        ("llama.attention.causal", Value::Bool(true)),
        ("quantize.imatrix.file", Value::String("x".into())),
    ] {
        assert_eq!(read_with(key, value).unwrap(), [], "{key}");
    }
}

fn words(segmenter: Segmenter, full: bool) -> Vocabulary {
    let ids = |ids: &[u32]| if full { ids.to_vec() } else { Vec::new() };
    let templates = [("tools", "T"), ("default", "<|im_end|>")].map(|(a, b)| (a.into(), b.into()));
    Vocabulary {
        tokens: ["a", "b", "ab", "<s>", "</s>", "<|im_end|>"].into_iter().collect(),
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
        hides_bos_from_templates: false,
        original: None,
    }
}

fn byte_pairs(name: &str, ignore_merges: bool, nfc: bool) -> Segmenter {
    let split = SPLITS.iter().find(|split| split.name == name).unwrap();
    Segmenter::BytePairs { split, merges: ["a b"].into_iter().collect(), ignore_merges, nfc }
}

#[test]
fn every_vocabulary_survives_a_file() {
    for [a, b, full] in (0..8).map(|bits| [1, 2, 4].map(|bit| bits & bit != 0)) {
        let pieces = Segmenter::Pieces {
            scores: vec![-1.5; 6],
            space_prefix: a,
            prefix_after_added: b,
            prefix_before_space: full,
        };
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

fn foreign(segmenter: Segmenter) -> Metadata {
    let mut metadata = through_a_file(|keys| vocabulary::write(&words(segmenter, true), keys));
    metadata.retain(|key| !key.starts_with("tritpack."));
    metadata
}

#[test]
fn a_pre_tokenizer_that_engines_cannot_use_is_renamed_and_reads_the_same() {
    for (given, written) in
        [(None, "llama-bpe"), (Some("default"), "llama-bpe"), (Some("falcon_e"), "falcon")]
    {
        let mut metadata = foreign(byte_pairs("gpt2", false, false));
        let tokens = ["a", "b", "ab", "<|begin_of_text|>", "</s>", "<|im_end|>"];
        metadata.set_texts("tokenizer.ggml.tokens", tokens);
        metadata.retain(|key| key != "tokenizer.ggml.pre");
        given.inspect(|&pre| metadata.set_text("tokenizer.ggml.pre", pre));
        let before = vocabulary::read(&metadata, &mut Vec::new()).unwrap();
        vocabulary::name_pre_tokenizer(&before, &mut metadata);
        assert_eq!(metadata.require::<&str>("tokenizer.ggml.pre").unwrap(), written);
        assert_eq!(vocabulary::read(&metadata, &mut Vec::new()).unwrap(), before);
    }
}

#[test]
fn the_keys_for_stop_tokens_go_to_those_that_engines_do_not_know() {
    let mut words = words(byte_pairs("gpt2", false, false), true);
    words.stops = vec![4, 5, 0, 1, 2];
    let metadata = through_a_file(|metadata| vocabulary::write(&words, metadata));
    let keyed = |role| metadata.require::<u32>(&format!("tokenizer.ggml.{role}_token_id")).unwrap();
    assert_eq!(["eos", "eot", "eom"].map(keyed), [4, 0, 1]);
    assert_eq!(vocabulary::stops_that_engines_miss(&words, None), [2]);
    assert_eq!(vocabulary::stops_that_engines_miss(&words, Some(&metadata)), [2]);
}

#[test]
fn a_tokenizer_key_that_is_not_applied_is_named() {
    for (key, flag, code) in [
        ("tokenizer.ggml.normalizer.lowercase", true, Some("setting_ignored")),
        ("tokenizer.ggml.normalizer.lowercase", false, None),
        ("tokenizer.ggml.add_sep_token", true, None),
        ("tokenizer.ggml.reverse_words", false, Some("unknown_setting")),
        ("tritpack.tokenizer.reverse_words", true, Some("unknown_setting")),
    ] {
        let mut metadata = foreign(byte_pairs("gpt2", false, false));
        metadata.set(key, Value::Bool(flag));
        let mut warnings = Vec::new();
        vocabulary::read(&metadata, &mut warnings).unwrap();
        assert_eq!(warnings.first().map(|warning| warning.code), code, "{key}");
        assert!(warnings.iter().all(|warning| warning.message.contains(key)));
    }
}

#[test]
fn a_template_that_ends_turns_otherwise_than_the_vocabulary_is_warned_of() {
    for (template, named) in [
        ("{{ text }}<|im_end|>", None),
        ("{{ text }}<|eot_id|>", Some("<|eot_id|>")),
        ("{{ text + eos_token }}", Some("<|im_end|>")),
    ] {
        let mut metadata = foreign(byte_pairs("gpt2", false, false));
        metadata.set_text("tokenizer.chat_template", template);
        metadata.retain(|key| key != "tokenizer.chat_template.tools");
        let mut warnings = Vec::new();
        vocabulary::read(&metadata, &mut warnings).unwrap();
        assert_eq!(warnings.len(), usize::from(named.is_some()), "{template}");
        for (warning, token) in warnings.iter().zip(named) {
            assert!(warning.code == "turn_end_missing" && warning.message.contains(token));
        }
    }
}
