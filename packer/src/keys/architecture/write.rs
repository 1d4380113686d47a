//! From an architecture to a GGUF's keys.

use gguf_rs_lib::format::GGUFValueType;
use tritpack_ternary::{Architecture, Attention, Metadata, Rope, RopeScaling, Value};

use super::names::*;

/// The keys of one architecture, in the order that they are set.
struct Keys<'a> {
    metadata: &'a mut Metadata,
    name: &'static str,
}

impl Keys<'_> {
    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.name)
    }

    fn count(&mut self, key: &str, count: usize) {
        self.metadata.set_count(self.full(key), count);
    }

    fn real(&mut self, key: &str, value: f32) {
        self.metadata.set(self.full(key), Value::F32(value));
    }

    fn text(&mut self, key: &str, text: &str) {
        self.metadata.set_text(self.full(key), text);
    }

    /// One value if all layers have the same, a list if they differ, and nothing if none has one.
    fn per_layer(&mut self, key: &str, counts: impl Iterator<Item = usize>) {
        let counts: Vec<usize> = counts.collect();
        match counts.first() {
            Some(&first) if counts.iter().all(|&count| count == first) => self.count(key, first),
            Some(_) => self.metadata.set_counts(&self.full(key), counts),
            None => {}
        }
    }

    fn rope(&mut self, rope: Rope) {
        self.real(ROPE_BASE, rope.base);
        match rope.scaling {
            RopeScaling::None => {}
            RopeScaling::Linear(factor) => {
                self.text(ROPE_SCALING, "linear");
                self.real(ROPE_FACTOR, factor);
            }
            RopeScaling::Yarn { factor, original_context } => {
                self.text(ROPE_SCALING, "yarn");
                self.real(ROPE_FACTOR, factor);
                self.count(ORIGINAL_CONTEXT, original_context);
            }
            RopeScaling::Long { magnitude, original_context } => {
                self.text(ROPE_SCALING, "longrope");
                self.real(ROPE_MAGNITUDE, magnitude);
                self.count(ORIGINAL_CONTEXT, original_context);
            }
        }
    }

    fn windows(&mut self, attentions: &[&Attention]) {
        let Some(size) = attentions.iter().find_map(|attention| attention.window) else { return };
        self.per_layer(WINDOW, attentions.iter().map(|attention| attention.window.unwrap_or(size)));
        let sliding = attentions.iter().map(|attention| Value::Bool(attention.window.is_some()));
        self.metadata.set_array(&self.full(WINDOW_PATTERN), GGUFValueType::Bool, sliding);
    }
}

/// Sets every key, since engines silently default several, and wrongly for many models.
pub(crate) fn write(architecture: &Architecture, metadata: &mut Metadata) {
    let name = architecture.family.name;
    metadata.set_text(ARCHITECTURE, name);
    let mut keys = Keys { metadata, name };
    let attentions: Vec<&Attention> = architecture.attentions().collect();
    let networks = || architecture.layers.iter().map(|layer| layer.feed_forward);
    let routings = || networks().filter_map(|network| network.routing());
    // Every family gives all its layers one head size and one rope.
    let Attention { head_size, rope, .. } = *attentions[0];

    keys.count(LAYERS, architecture.layers.len());
    keys.count(CONTEXT, architecture.context);
    keys.count(WIDTH, architecture.width);
    keys.per_layer(HIDDEN, networks().map(|network| network.hidden()));
    keys.count(VOCABULARY, architecture.vocabulary);
    keys.per_layer(HEADS, attentions.iter().map(|attention| attention.heads));
    keys.per_layer(KV_HEADS, attentions.iter().map(|attention| attention.kv_heads));
    keys.count(KEY_SIZE, head_size);
    keys.count(VALUE_SIZE, head_size);
    keys.real(NORM_EPSILON, architecture.norm_epsilon);
    keys.count(ROPE_WIDTH, head_size);
    keys.rope(rope);
    keys.windows(&attentions);
    if architecture.family.has_experts {
        keys.per_layer(EXPERTS, routings().map(|routing| routing.count));
        keys.per_layer(EXPERTS_USED, routings().map(|routing| routing.used));
        keys.per_layer(EXPERT_HIDDEN, networks().map(|network| network.hidden()));
    }
    if architecture.family.has_multipliers {
        keys.real(EMBEDDING_SCALE, architecture.multipliers.embedding);
        keys.real(RESIDUAL_SCALE, architecture.multipliers.residual);
        keys.real(LOGIT_SCALE, architecture.multipliers.logit_divisor);
    }
}

/// A copy of a GGUF's metadata. If its keys made the model one of another family than it names,
/// it gets that family's name, since engines go by the name alone.
pub(crate) fn carry(source: &Metadata, architecture: Option<&Architecture>) -> Metadata {
    let old = source.value(ARCHITECTURE).and_then(Value::as_str);
    let family = architecture.map(|architecture| architecture.family);
    let (Some(old), Some(family)) = (old, family) else { return source.clone() };
    if old == family.name || family.aliases.contains(&old) {
        return source.clone();
    }
    let mut renamed = Metadata::default();
    for (key, value) in source.iter() {
        match key.strip_prefix(old).filter(|rest| rest.starts_with('.')) {
            Some(rest) => renamed.set([family.name, rest].concat(), value.clone()),
            None => renamed.set(key, value.clone()),
        };
    }
    renamed.set_text(ARCHITECTURE, family.name);
    renamed
}
