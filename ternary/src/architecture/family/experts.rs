//! The settings of a mixture of experts, which several families have.

use serde_json::{Value, json};

use crate::graph_keys::{KeyReader, KeyWriter};
use crate::json::Node;
use crate::{Code, Hyperparameters, Result, Routing};

pub(super) const CONFIG_KEYS: &[&str] = &[
    "num_experts",
    "num_local_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "norm_topk_prob",
];

pub(super) const COUNT: &str = "expert_count";
pub(super) const USED: &str = "expert_used_count";
pub(super) const HIDDEN: &str = "expert_feed_forward_length";

/// `renormalizes` is the class's default of `norm_topk_prob`.
pub(super) fn read_config(
    config: Node,
    renormalizes: bool,
    settings: &mut Hyperparameters,
) -> Result<()> {
    let stated = config.at("norm_topk_prob");
    if !stated.get_or(renormalizes)? {
        return Err(stated.unsupported(Code::UnsupportedSetting));
    }
    let routing = Routing {
        count: config.at("num_experts").or(config.at("num_local_experts")).require()?,
        used: config.at("num_experts_per_tok").require()?,
    };
    let hidden = config.at("moe_intermediate_size").require()?;
    for layer in &mut settings.layers {
        (layer.routing, layer.hidden) = (Some(routing), hidden);
    }
    Ok(())
}

pub(super) fn write_config(settings: &Hyperparameters, config: &mut Value) {
    let layer = settings.layers[0];
    config["num_experts"] = json!(layer.routing.map(|routing| routing.count));
    config["num_experts_per_tok"] = json!(layer.routing.map(|routing| routing.used));
    config["moe_intermediate_size"] = json!(layer.hidden);
    config["norm_topk_prob"] = json!(true);
    config["decoder_sparse_step"] = json!(1);
    config["mlp_only_layers"] = json!([]);
}

pub(super) fn read_gguf(keys: KeyReader, settings: &mut Hyperparameters) -> Result<()> {
    let count = keys.require(COUNT)?;
    let hidden = keys.per_layer(HIDDEN, settings.layers.len())?;
    let used = keys.per_layer(USED, settings.layers.len())?;
    for ((layer, hidden), used) in settings.layers.iter_mut().zip(hidden).zip(used) {
        (layer.routing, layer.hidden) = (Some(Routing { count, used }), hidden);
    }
    Ok(())
}

pub(super) fn write_gguf(settings: &Hyperparameters, keys: &mut KeyWriter) {
    let routings = || settings.layers.iter().filter_map(|layer| layer.routing);
    keys.per_layer(COUNT, routings().map(|routing| routing.count));
    keys.per_layer(USED, routings().map(|routing| routing.used));
    keys.per_layer(HIDDEN, settings.layers.iter().map(|layer| layer.hidden));
}
