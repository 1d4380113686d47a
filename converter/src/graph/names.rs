//! The Hub's tensor names as GGUF's, with each layer's experts as one tensor.

use std::collections::{BTreeMap, HashMap};

use tritpack_ternary::{Encoding, Error, ReadAt, Result, Role, Shape, Tensor, limits, views};

use super::Graph;
use crate::container::{Element, Stored};
use crate::storage::drop_padding;

const OUTER: [(&str, &str); 3] =
    [("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output")];

const BLOCK: [(&str, &str); 19] = [
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.attn_sub_norm", "attn_sub_norm"),
    ("self_attn.inner_attn_ln", "attn_sub_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.ffn_sub_norm", "ffn_sub_norm"),
    ("mlp.ffn_layernorm", "ffn_sub_norm"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.switch_mlp.gate_proj", "ffn_gate_exps"),
    ("mlp.switch_mlp.up_proj", "ffn_up_exps"),
    ("mlp.switch_mlp.down_proj", "ffn_down_exps"),
];

const EXPERT: [(&str, &str); 3] =
    [("gate_proj", "ffn_gate_exps"), ("up_proj", "ffn_up_exps"), ("down_proj", "ffn_down_exps")];

/// The GGUF name, and the expert's number if the tensor is one expert.
fn gguf_name(name: &str) -> Option<(String, Option<usize>)> {
    let find = |table: &[(&str, &'static str)], key: &str| {
        table.iter().find(|(hub, _)| *hub == key).map(|(_, gguf)| *gguf)
    };
    let module = name.strip_suffix(".weight")?;
    let Some(rest) = module.strip_prefix("model.layers.") else {
        return Some((format!("{}.weight", find(&OUTER, module)?), None));
    };
    let (layer, rest) = rest.split_once('.')?;
    let (part, expert) = match rest.strip_prefix("mlp.experts.").and_then(|r| r.split_once('.')) {
        Some((expert, rest)) => (find(&EXPERT, rest)?, Some(expert.parse().ok()?)),
        None => (find(&BLOCK, rest)?, None),
    };
    Some((format!("blk.{layer}.{part}.weight"), expert))
}

/// The tensors of `graph` in their order of use, if `tensors` are just those.
pub(crate) fn rename(graph: &Graph, tensors: &[Tensor], tied: bool) -> Result<Vec<Tensor>> {
    let mut groups: BTreeMap<String, Vec<(Option<usize>, &Tensor)>> = BTreeMap::new();
    for tensor in tensors {
        let unknown = |why| Error::unsupported("unsupported_tensor", why).in_tensor(&tensor.name);
        let (name, expert) = gguf_name(&tensor.name).ok_or_else(|| {
            unknown("it is not understood, and leaving it out could change the model")
        })?;
        if tensor.encoding().is_some_and(|encoding| encoding.float().is_none()) {
            return Err(unknown("its type is none of F16, BF16 and F32"));
        }
        groups.entry(name).or_default().push((expert, tensor));
    }
    if tied && !groups.contains_key("token_embd.weight") {
        let head = groups.remove("output.weight");
        groups.extend(head.map(|head| ("token_embd.weight".into(), head)));
    } else if !tied && !groups.contains_key("output.weight") {
        let message = "it is missing, though `tie_word_embeddings` is not set";
        return Err(inconsistent(message).in_tensor("lm_head.weight"));
    }

    let wanted: HashMap<_, _> = graph.architecture.tensors().into_iter().collect();
    let mut renamed = graph.rope_factors.clone();
    for (name, group) in groups {
        let mut tensor = join(name, group)?;
        if let Some(dimensions) = wanted.get(&tensor.name) {
            drop_padding(&mut tensor, dimensions)?;
        }
        // Engines want norms and routers in F32, which holds every source's values.
        let is_small = tensor.role() == Role::Other;
        renamed.push(if is_small { views::encode(&tensor, Encoding::F32)? } else { tensor });
    }
    let order = graph.architecture.arrange(&renamed)?;
    Ok(order.into_iter().map(|place| renamed[place].clone()).collect())
}

fn inconsistent(message: impl Into<String>) -> Error {
    let hint = "use the settings that were saved with these weights, or download both again";
    Error::refused("inconsistent", message, hint)
}

/// One tensor from all that map to `name`: itself, or experts numbered from zero.
fn join(name: String, mut group: Vec<(Option<usize>, &Tensor)>) -> Result<Tensor> {
    if let [(None, tensor)] = group[..] {
        return Ok(Tensor { name, ..tensor.clone() });
    }
    group.sort_by_key(|(expert, _)| *expert);
    if let Some((_, (_, odd))) = group.iter().enumerate().find(|(i, (e, _))| *e != Some(*i)) {
        let message = format!("it is one too many for `{name}`, or an expert before it is missing");
        return Err(inconsistent(message).in_tensor(&odd.name));
    }
    views::stack(&name, &group.into_iter().map(|(_, expert)| expert.clone()).collect::<Vec<_>>())
}

/// Cuts transformers 5's fused experts into the matrices that it otherwise saves, so that both
/// forms take one path from here on. `gate_up_proj` has each expert's gate rows first.
pub(crate) fn unfuse_experts(tensors: &mut BTreeMap<String, Stored>) -> Result<()> {
    let parts_of = |name: &str| match name.rsplit_once(".experts.") {
        Some((_, "gate_up_proj")) => &["gate_proj", "up_proj"][..],
        Some((_, "down_proj")) => &["down_proj"],
        _ => &[],
    };
    let is_fused = |name: &String, stored: &mut Stored| {
        matches!(stored.element, Element::Plain(_)) && !parts_of(name).is_empty()
    };
    for (name, fused) in tensors.extract_if(.., is_fused).collect::<Vec<_>>() {
        let (parts, module) = (parts_of(&name), name.rsplit_once('.').unwrap_or_default().0);
        let (experts, rows, columns) = match *fused.shape.dimensions() {
            [experts, rows, columns] if rows.is_multiple_of(parts.len()) => {
                (experts, rows, columns)
            }
            _ => return Err(inconsistent("it is no stack of experts").in_tensor(&name)),
        };
        let count = experts * parts.len();
        limits::TENSORS.check((tensors.len() + count) as u64)?;
        let (shape, size) =
            (Shape::of(&[rows / parts.len(), columns])?, fused.bytes.size() / count as u64);
        for index in 0..count {
            let (expert, part) = (index / parts.len(), parts[index % parts.len()]);
            let bytes = fused.bytes.slice(index as u64 * size, size)?;
            let matrix = Stored { element: fused.element, shape: shape.clone(), bytes };
            if tensors.insert(format!("{module}.{expert}.{part}.weight"), matrix).is_some() {
                return Err(inconsistent("its experts are also stored apart").in_tensor(&name));
            }
        }
    }
    Ok(())
}
