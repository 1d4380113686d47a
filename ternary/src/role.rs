//! What a tensor does in its model, read from its name in either GGUF's or the Hub's convention.

use serde::Serialize;

/// The part that a matrix plays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Attention's query projection.
    Q,
    /// Attention's key projection.
    K,
    /// Attention's value projection.
    V,
    /// Attention's output projection.
    O,
    /// The feed-forward gate.
    Gate,
    /// The feed-forward input projection.
    Up,
    /// The feed-forward output projection.
    Down,
    /// Any projection of an expert.
    Experts,
    /// Any other projection in a block, such as those of linear attention.
    Projection,
    /// The token embedding.
    Embedding,
    /// The output head.
    Head,
    /// Norms, routers, vision towers and the rest.
    Other,
}

impl Role {
    /// The role of a matrix with this name, in a GGUF or in a checkpoint.
    pub fn of(name: &str) -> Self {
        let name = name.strip_suffix(".weight").unwrap_or(name);
        let has = |wanted: &[&str]| name.split('.').any(|part| wanted.contains(&part));
        match name.rsplit('.').next().unwrap_or(name) {
            _ if has(&["visual", "vision_tower", "vision_model", "v", "mtp", "nextn"]) => {
                Self::Other
            }
            "token_embd" | "embed_tokens" | "word_embeddings" | "wte" => Self::Embedding,
            "output" | "lm_head" => Self::Head,
            "ffn_gate_exps" | "ffn_up_exps" | "ffn_down_exps" | "ffn_gate_up_exps" => Self::Experts,
            last if last.ends_with("_proj") && has(&["experts", "switch_mlp"]) => Self::Experts,
            "attn_q" | "q_proj" => Self::Q,
            "attn_k" | "k_proj" => Self::K,
            "attn_v" | "v_proj" => Self::V,
            "attn_output" | "o_proj" => Self::O,
            "ffn_gate" | "gate_proj" => Self::Gate,
            "ffn_up" | "up_proj" => Self::Up,
            "ffn_down" | "down_proj" => Self::Down,
            "attn_qkv" | "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_out" => Self::Projection,
            "attn_qkv_gate" | "ssm_beta_alpha" => Self::Projection,
            last if last.ends_with("_proj") || last.starts_with("in_proj") => Self::Projection,
            _ => Self::Other,
        }
    }

    /// The role's name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Q => "q",
            Self::K => "k",
            Self::V => "v",
            Self::O => "o",
            Self::Gate => "gate",
            Self::Up => "up",
            Self::Down => "down",
            Self::Experts => "experts",
            Self::Projection => "projection",
            Self::Embedding => "embedding",
            Self::Head => "head",
            Self::Other => "other",
        }
    }

    /// Whether this is one of the block projections that a ternary model keeps in trits.
    pub fn is_projection(self) -> bool {
        self <= Self::Projection
    }

    /// Whether this is the embedding or the head.
    pub fn is_vocabulary(self) -> bool {
        matches!(self, Self::Embedding | Self::Head)
    }
}
