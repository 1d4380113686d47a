//! Which class a checkpoint is of, and so which family.

use tritpack_ternary::{Class, Code, Error, Family, Nonlinearity, Result};

use crate::json::Node;

const UNSUPPORTED: Code = Code::UnsupportedArchitecture;

/// Ternary models whose graphs we lack, by the start of their class and of their model type.
const AUDITED_ONLY: [(&[&str], &str); 3] = [
    (&["Qwen3_5", "qwen3_5"], "Ternary Bonsai 27B's linear attention"),
    (&["prism_hadamard"], "Ternary Bonsai 2's linear attention and Hadamard rotation"),
    (&["Maple", "maple"], "Maple's sliding attention"),
];

fn classes() -> impl Iterator<Item = &'static Class> {
    Family::ALL.iter().flat_map(|family| family.classes)
}

/// What a name in `architectures` starts with, if it is that of a decoder with or without its head.
fn stem(name: &str) -> Option<&str> {
    // PyTorch's FSDP2 puts a subclass of its own in the model's place, and that name is saved.
    let name = name.strip_prefix("FSDP").unwrap_or(name);
    name.strip_suffix("ForCausalLM").or_else(|| name.strip_suffix("Model"))
}

fn unknown(name: &str) -> Error {
    let is_meant = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let reason = match AUDITED_ONLY.iter().find(|(starts, _)| is_meant(starts)) {
        Some((_, graph)) => format!(": it needs {graph}"),
        None => String::new(),
    };
    Error::unsupported(UNSUPPORTED, format!("the architecture `{name}` is not supported{reason}"))
}

/// The class that `architectures` and `model_type` name. Either may be missing.
///
/// transformers picks the graph by `model_type`, and a repository's own code by `architectures`.
/// Where the two disagree, nothing tells which model was meant.
pub(crate) fn of(config: Node) -> Result<&'static Class> {
    let model_type = config.at("model_type");
    let Some(name) = config.at("architectures").items().next() else {
        let model_type: &str = model_type.require()?;
        let class = classes().find(|class| class.model_type == model_type);
        return class.ok_or_else(|| unknown(model_type));
    };
    let name: &str = name.require()?;
    let class = classes().find(|class| Some(class.stem) == stem(name));
    let class = class.ok_or_else(|| unknown(name))?;
    match model_type.get::<&str>()? {
        Some(found) if found != class.model_type => {
            let expected = class.model_type;
            let message = format!(
                "`model_type` in `config.json` is `{found}`, but that of `{name}` is `{expected}`, \
                 and the two may compute different models"
            );
            Err(Error::unsupported(UNSUPPORTED, message))
        }
        _ => Ok(class),
    }
}

/// The family of a model of `class` with the nonlinearity that `config` names.
pub(super) fn family(class: &Class, config: Node) -> Result<&'static Family> {
    let setting = config.at("hidden_act");
    let nonlinearity = setting.get()?.map_or(Some(class.nonlinearity), Nonlinearity::named);
    let has_class = |family: &Family| family.classes.iter().any(|own| own.stem == class.stem);
    let mut families = Family::ALL.iter().copied().filter(|family| has_class(family));
    let family = families.find(|family| Some(family.nonlinearity) == nonlinearity);
    family.ok_or_else(|| setting.unsupported(Code::UnsupportedActivation))
}

/// Whether a checkpoint without a head uses its embedding as one.
pub(crate) fn ties_head(config: Node) -> Result<bool> {
    let default = of(config).is_ok_and(|class| class.tied);
    Ok(config.at("tie_word_embeddings").get_or(default)?
        || config.at("share_embedding").get_or(false)?)
}
