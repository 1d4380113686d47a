//! A checkpoint of random weights at a real model's size, for timing converters.
//!
//! It is a plain F16 Llama with a SentencePiece tokenizer, so that llama.cpp's converter, which
//! refuses any byte-level vocabulary that it has not seen, can be timed on it too.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use prost::Message;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use sentencepiece_model::{ModelProto, ModelType, NormalizerSpec, SentencePiece, TrainerSpec};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tritpack_packer::{Replacement, StagedFolder};
use tritpack_ternary::{Code, Error, Float, Progress, Result, limits, text};

use super::pieces::pieces;

// The shapes of BitNet b1.58 2B4T.
const WIDTH: usize = 2560;
const FEED_FORWARD: usize = 6912;
const HEADS: usize = 20;
const KV_HEADS: usize = 5;

/// The share of zeros in that model.
const ZERO_DENSITY: f32 = 0.42;

/// The key in `config.json` that makes a folder ours to overwrite.
const MARK: &str = "tritpack_synthetic";

/// The size and storage of the checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct Checkpoint {
    /// Decoder blocks.
    pub layers: usize,
    /// Tokens, at least [`Self::MIN_VOCABULARY`].
    pub vocabulary: usize,
    /// Whether the projections are declared master weights, rather than ternary already.
    pub masters: bool,
}

impl Checkpoint {
    /// Room for the control tokens, the bytes and the letters.
    pub const MIN_VOCABULARY: usize = 288;

    /// Writes the checkpoint, the same on every run, and returns the size of its weights' file.
    pub fn write(&self, folder: &Path, progress: &Progress) -> Result<u64> {
        limits::LAYERS.check(self.layers as u64)?;
        limits::TOKENS.check(self.vocabulary as u64)?;
        let staged = StagedFolder::new(folder, progress)?;
        let is_ours = holds_synthetic_checkpoint(folder);
        let mut entries = folder.read_dir().into_iter().flatten().flatten();
        if !is_ours && entries.any(|entry| !staged.path().starts_with(entry.path())) {
            let message = format!("`{}` holds other files", folder.display());
            return Err(Error::refused(Code::OutputExists, message, "name a new or empty folder"));
        }
        let settings = json!({ "tokenizer_class": "LlamaTokenizer", "add_bos_token": true });
        for (name, content) in [
            ("config.json", format!("{:#}\n", self.config()).into_bytes()),
            ("tokenizer_config.json", format!("{settings:#}\n").into_bytes()),
            ("tokenizer.model", self.tokenizer().encode_to_vec()),
        ] {
            let path = staged.path().join(name);
            fs::write(&path, content).map_err(|cause| Error::io("write", &path, &cause))?;
        }
        let size = self.write_weights(&staged.path().join("model.safetensors"), progress)?;
        let rules =
            Replacement { entry_point: "config.json", old_files: &[], inputs: &[], force: is_ours };
        staged.publish(&rules, progress).map_err(|error| match error.id() {
            Code::OutputExists => error.with_hint("name a new or empty folder"),
            _ => error,
        })?;
        Ok(size)
    }

    fn config(&self) -> Value {
        let mut config = json!({
            MARK: true,
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "torch_dtype": "float16",
            "hidden_act": "silu",
            "hidden_size": WIDTH,
            "intermediate_size": FEED_FORWARD,
            "num_hidden_layers": self.layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "rope_theta": 5e5,
            "tie_word_embeddings": true,
            "bos_token_id": 1,
            "eos_token_id": 2,
        });
        if self.masters {
            config["quantization_config"] = json!({
                "quant_method": "bitnet",
                "linear_class": "autobitlinear",
                "quantization_mode": "online",
            });
        }
        config
    }

    fn tokenizer(&self) -> ModelProto {
        let pieces = pieces(self.vocabulary).enumerate().map(|(id, (text, kind))| SentencePiece {
            piece: Some(text),
            score: Some(-(id as f32)),
            // GGUF took its numbers for the kinds from SentencePiece.
            r#type: Some(kind as i32),
        });
        ModelProto {
            pieces: pieces.collect(),
            trainer_spec: Some(TrainerSpec {
                model_type: Some(ModelType::Bpe.into()),
                byte_fallback: Some(true),
                ..TrainerSpec::default()
            }),
            normalizer_spec: Some(NormalizerSpec {
                remove_extra_whitespaces: Some(false),
                ..NormalizerSpec::default()
            }),
            ..ModelProto::default()
        }
    }

    fn tensors(&self) -> Vec<(String, TensorInfo)> {
        let keys = WIDTH / HEADS * KV_HEADS;
        let block: [(&str, &[usize]); 9] = [
            ("input_layernorm", &[WIDTH]),
            ("self_attn.q_proj", &[WIDTH, WIDTH]),
            ("self_attn.k_proj", &[keys, WIDTH]),
            ("self_attn.v_proj", &[keys, WIDTH]),
            ("self_attn.o_proj", &[WIDTH, WIDTH]),
            ("post_attention_layernorm", &[WIDTH]),
            ("mlp.gate_proj", &[FEED_FORWARD, WIDTH]),
            ("mlp.up_proj", &[FEED_FORWARD, WIDTH]),
            ("mlp.down_proj", &[WIDTH, FEED_FORWARD]),
        ];
        let mut modules = vec![("embed_tokens".to_owned(), vec![self.vocabulary, WIDTH])];
        for layer in 0..self.layers {
            modules.extend(
                block.map(|(name, shape)| (format!("layers.{layer}.{name}"), shape.into())),
            );
        }
        modules.push(("norm".to_owned(), vec![WIDTH]));
        let mut end = 0;
        let tensors = modules.into_iter().map(|(module, shape)| {
            let start = end;
            end += Float::F16.bytes() * shape.iter().product::<usize>();
            let info = TensorInfo { dtype: Dtype::F16, shape, data_offsets: (start, end) };
            (format!("model.{module}.weight"), info)
        });
        tensors.collect()
    }

    /// The weight of tensor `name` that each value of a random byte stands for.
    fn palette(&self, name: &str, scale: f32) -> [[u8; 2]; 256] {
        let values: [f32; 256] = std::array::from_fn(|byte| {
            // The low bit is the sign, and the other seven give a rank between 0 and 1.
            let sign = [1.0, -1.0][byte % 2];
            let rank = ((byte / 2) as f32 + 0.5) / 128.0;
            if name.ends_with("norm.weight") {
                1.0
            } else if name.contains("_proj") && !self.masters {
                if rank < ZERO_DENSITY { 0.0 } else { sign * scale }
            } else {
                // This is Laplace's distribution, of which absmean rounds 39% to zero.
                sign * scale * -rank.ln()
            }
        });
        let mut bytes = Vec::new();
        Float::F16.encode(&values, &mut bytes);
        std::array::from_fn(|byte| [bytes[2 * byte], bytes[2 * byte + 1]])
    }

    fn write_weights(&self, path: &Path, progress: &Progress) -> Result<u64> {
        /// The weights in one write. They take 256 kB, so they are still in the cache when written.
        const PIECE: usize = 1 << 17;
        let unwritable = |cause| Error::io("write", path, &cause);
        let tensors = self.tensors();
        let format = [("format".to_owned(), "pt".to_owned())].into();
        let metadata = Metadata::new(Some(format), tensors.clone()).expect("offsets are in order");
        let mut header = serde_json::to_vec(&metadata).expect("the keys are strings");
        header.resize(header.len().next_multiple_of(8), b' ');
        let header = [&(header.len() as u64).to_le_bytes()[..], &header].concat();
        let mut file = File::create(path).map_err(unwritable)?;
        file.write_all(&header).map_err(unwritable)?;

        progress.begin("writing the checkpoint", metadata.data_len() as u64);
        let mut random = fastrand::Rng::with_seed(0);
        let mut draws = vec![0; PIECE];
        for (name, info) in tensors {
            let palette = self.palette(&name, 0.015 + 0.01 * random.f32());
            let count: usize = info.shape.iter().product();
            for start in (0..count).step_by(PIECE) {
                let draws = &mut draws[..PIECE.min(count - start)];
                random.fill(draws);
                let weights: Vec<[u8; 2]> =
                    draws.iter().map(|&draw| palette[usize::from(draw)]).collect();
                file.write_all(weights.as_flattened()).map_err(unwritable)?;
                progress.advance(weights.as_flattened().len() as u64)?;
            }
        }
        Ok((header.len() + metadata.data_len()) as u64)
    }
}

/// Whether the `config.json` in `folder` has our [`MARK`]. One that cannot be read is not ours.
fn holds_synthetic_checkpoint(folder: &Path) -> bool {
    let Ok(config) = text::read(&folder.join("config.json"), limits::SETTINGS_BYTES) else {
        return false;
    };
    let keys = serde_json::from_str::<HashMap<String, IgnoredAny>>(&config);
    keys.is_ok_and(|keys| keys.contains_key(MARK))
}
