//! What the HTTP side knows of the model, and the routes that need nothing more.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use tritpack_text::Tokenizer;

use crate::failure::{Failure, Outcome};
use crate::fields::Fields;
use tritpack_runtime::Capacity;

pub(crate) struct Model {
    pub name: String,
    pub tokenizer: Tokenizer,
    pub capacity: Capacity,
    /// When it was loaded, as a Unix time.
    pub loaded: u64,
}

/// The seconds since 1970.
pub(crate) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl Model {
    /// Answers `/v1/models`. `max_model_len` is vLLM's name for the context.
    pub fn list(&self) -> Value {
        let model = json!({
            "id": self.name, "object": "model", "created": self.loaded, "owned_by": "tritpack",
            "max_model_len": self.capacity.context,
        });
        json!({ "object": "list", "data": [model] })
    }

    /// Answers `/tokenize`, as llama.cpp does.
    pub fn tokenize(&self, body: &[u8]) -> Outcome<Value> {
        let mut fields = Fields::parse(body)?;
        let content: String = fields.required("content", "a text")?;
        let adds_special = fields.flag("add_special")?.unwrap_or(false);
        fields.only("parse_special", true)?;
        fields.only("with_pieces", false)?;
        fields.finish()?;
        let tokens = match adds_special {
            true => self.tokenizer.encode(&content),
            false => self.tokenizer.encode_bare(&content),
        };
        Ok(json!({ "tokens": tokens.map_err(|error| Failure::refusal("content", &error))? }))
    }

    /// Answers `/detokenize`, as llama.cpp does: control tokens are spelled out.
    pub fn detokenize(&self, body: &[u8]) -> Outcome<Value> {
        let mut fields = Fields::parse(body)?;
        let tokens: Vec<u32> = fields.required("tokens", "a list of token ids")?;
        fields.finish()?;
        let mut bytes = Vec::new();
        for token in tokens {
            self.capacity.check_token(token).map_err(|error| Failure::refusal("tokens", &error))?;
            bytes.extend(self.tokenizer.spell(token));
        }
        Ok(json!({ "content": String::from_utf8_lossy(&bytes) }))
    }
}
