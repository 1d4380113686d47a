//! A GGUF's keys that start with the name of its architecture, as llama.cpp has them.

use crate::classes::{Plain, Section};
use crate::{Code, Error, FromValue, Metadata, Result, Value};

/// The keys that every family has. All but the first follow the architecture's name.
#[expect(missing_docs, reason = "each is what its name and llama.cpp say")]
pub mod names {
    pub const ARCHITECTURE: &str = "general.architecture";

    pub const LAYERS: &str = "block_count";
    pub const DRAFT_LAYERS: &str = "nextn_predict_layers";
    pub const RECURRENT_LAYERS: &str = "attention.recurrent_layers";
    pub const CONTEXT: &str = "context_length";
    pub const WIDTH: &str = "embedding_length";
    pub const HIDDEN: &str = "feed_forward_length";
    pub const VOCABULARY: &str = "vocab_size";
    pub const NONLINEARITY: &str = "hidden_activation";
    pub const NORM_EPSILON: &str = "attention.layer_norm_rms_epsilon";
    /// This one is tritpack's own: no engine has the norms of `use_rms_norm`.
    pub const INPUT_NORM_EPSILON: &str = "input_norm_rms_epsilon";

    pub const HEADS: &str = "attention.head_count";
    pub const KV_HEADS: &str = "attention.head_count_kv";
    pub const KEY_SIZE: &str = "attention.key_length";
    pub const VALUE_SIZE: &str = "attention.value_length";
    pub const WINDOW: &str = "attention.sliding_window";
    pub const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";

    pub const ROPE_WIDTH: &str = "rope.dimension_count";
    pub const ROPE_BASE: &str = "rope.freq_base";
    pub const ROPE_SCALING: &str = "rope.scaling.type";
    pub const ROPE_FACTOR: &str = "rope.scaling.factor";
    pub const OLD_ROPE_FACTOR: &str = "rope.scale_linear";
    pub const ROPE_MAGNITUDE: &str = "rope.scaling.attn_factor";
    pub const YARN_MAGNITUDE: &str = "rope.scaling.yarn_attn_factor";
    pub const ORIGINAL_CONTEXT: &str = "rope.scaling.original_context_length";
}

/// Reads the keys that start with a prefix, by the rest of their names.
#[derive(Clone, Copy)]
pub struct KeyReader<'a> {
    metadata: &'a Metadata,
    prefix: &'a str,
}

impl<'a> KeyReader<'a> {
    /// `prefix` ends in a full stop, or is empty.
    pub fn new(metadata: &'a Metadata, prefix: &'a str) -> Self {
        Self { metadata, prefix }
    }

    /// The whole name of `key`.
    pub fn full(self, key: &str) -> String {
        [self.prefix, key].concat()
    }

    /// Whether the file has `key`.
    pub fn has(self, key: &str) -> bool {
        self.metadata.value(&self.full(key)).is_some()
    }

    /// Whether the file has a list for `key`.
    pub fn is_list(self, key: &str) -> bool {
        self.metadata.value(&self.full(key)).and_then(Value::array_length).is_some()
    }

    /// The value of `key`, if the file has it.
    pub fn get<T: FromValue<'a>>(self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full(key))
    }

    /// The value of `key`.
    pub fn require<T: FromValue<'a>>(self, key: &str) -> Result<T> {
        self.metadata.require(&self.full(key))
    }

    /// Refuses a setting that is there and is not the one that our graphs compute.
    pub fn expect<T: FromValue<'a> + PartialEq>(self, key: &str, expected: T) -> Result<()> {
        match self.get::<T>(key)? {
            Some(found) if found != expected => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    /// A setting that is one value for all `layers`, or a list with one for each.
    pub fn per_layer<T: FromValue<'a> + Clone>(self, key: &str, layers: usize) -> Result<Vec<T>> {
        if !self.is_list(key) {
            return Ok(vec![self.require(key)?; layers]);
        }
        let values: Vec<T> = self.require(key)?;
        if values.len() != layers {
            let count = values.len();
            let message = format!("`{}` has {count} values for {layers} layers", self.full(key));
            return Err(Error::inconsistent(message));
        }
        Ok(values)
    }

    /// The error for a setting that asks for what we do not compute.
    pub fn unsupported(self, key: &str) -> Error {
        let key = self.full(key);
        let value = match self.metadata.value(&key).map(plain) {
            Some(Plain::Flag(flag)) => flag.to_string(),
            Some(Plain::Number(number)) => (number as f32).to_string(),
            Some(Plain::Text(text)) => format!("`{text:.100}`"),
            Some(Plain::Collection(length)) => format!("a list of {length} values"),
            None => "missing".to_owned(),
        };
        let message = format!("`{key:.100}` is {value}, which is not supported");
        Error::unsupported(Code::UnsupportedSetting, message)
    }
}

fn plain(value: &Value) -> Plain<'_> {
    match value {
        Value::Bool(flag) => Plain::Flag(*flag),
        Value::String(text) => Plain::Text(text),
        Value::Texts(texts) => Plain::Collection(texts.len()),
        Value::Array(_, values) => Plain::Collection(values.len()),
        number => Plain::Number(number.as_number().unwrap_or(f64::NAN)),
    }
}

impl Section for KeyReader<'_> {
    fn place(&self) -> String {
        "the file's metadata".to_owned()
    }

    fn settings(&self) -> impl Iterator<Item = (&str, Plain<'_>)> {
        let settings = self.metadata.iter();
        settings.filter_map(|(key, value)| Some((key.strip_prefix(self.prefix)?, plain(value))))
    }

    fn refusal(&self, key: &str, _: Code) -> Error {
        self.unsupported(key)
    }
}

/// Sets the keys of one architecture.
pub struct KeyWriter<'a> {
    metadata: &'a mut Metadata,
    architecture: &'a str,
}

impl<'a> KeyWriter<'a> {
    /// Starts by naming the `architecture`.
    pub fn new(metadata: &'a mut Metadata, architecture: &'a str) -> Self {
        metadata.set_text(names::ARCHITECTURE, architecture);
        Self { metadata, architecture }
    }

    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    /// Sets a count.
    pub fn count(&mut self, key: &str, count: usize) {
        self.metadata.set_count(self.full(key), count);
    }

    /// Sets a float.
    pub fn real(&mut self, key: &str, value: f32) {
        self.metadata.set(self.full(key), Value::F32(value));
    }

    /// Sets a string.
    pub fn text(&mut self, key: &str, text: &str) {
        self.metadata.set_text(self.full(key), text);
    }

    /// Sets a list of `values`, which are of one type. An empty one is left out.
    pub fn list(&mut self, key: &str, values: impl IntoIterator<Item = Value>) {
        let mut values = values.into_iter().peekable();
        if let Some(element_type) = values.peek().map(Value::value_type) {
            self.metadata.set_array(&self.full(key), element_type, values);
        }
    }

    /// Sets one value if all layers have the same, and a list if they differ.
    pub fn per_layer(&mut self, key: &str, counts: impl Iterator<Item = usize>) {
        let counts: Vec<usize> = counts.collect();
        match counts.first() {
            Some(&first) if counts.iter().all(|&count| count == first) => self.count(key, first),
            _ => self.list(key, counts.into_iter().map(|count| Value::U32(count as u32))),
        }
    }
}
