//! What `config.json` says about how the weights are stored.

use regex_lite::Regex;
use tritpack_ternary::{Error, Result};

use crate::graph::Class;
use crate::json::Node;

/// What transformers' `weight_scale` does to the trits. Its size does not tell.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Convention {
    Divisor,
    Multiplier,
}

pub(crate) struct Declaration<'a> {
    /// Set if the layers are transformers' BitNet layers, with trits that are stored.
    pub(super) convention: Option<Convention>,
    /// Whether the projections are master weights, which the model quantizes as it runs.
    pub(super) masters: bool,
    /// MLX's settings.
    pub(super) mlx: Node<'a>,
    /// ParetoQ's choice of quantizer.
    pub(super) clip_bits: Node<'a>,
    /// Matches the modules that stay as they are.
    exempt: Option<Regex>,
}

impl<'a> Declaration<'a> {
    pub(crate) fn read(config: Node<'a>) -> Result<Self> {
        let settings = config.at("quantization_config");
        let masters = Class::of(config).is_ok_and(|class| class.has_masters);
        let mut declaration = Self {
            convention: None,
            masters,
            mlx: config.at("quantization").or(settings),
            clip_bits: config.at("w_bits"),
            exempt: masters.then(|| matcher(["lm_head"])).flatten(),
        };
        match settings.at("quant_method").get::<&str>()? {
            None => return Ok(declaration),
            Some(method) if method.eq_ignore_ascii_case("bitnet") => {}
            Some(method) => {
                let message = format!("this checkpoint is quantized with `{method}`, not ternary");
                let hint = "use the ternary checkpoint that it was made from";
                return Err(Error::refused("unsupported_quantization", message, hint));
            }
        }
        let (class, mode) = (settings.at("linear_class"), settings.at("quantization_mode"));
        declaration.convention = match (class.get_or("bitlinear")?, mode.get_or("offline")?) {
            ("bitlinear", _) => Some(Convention::Divisor),
            ("autobitlinear", "offline") => Some(Convention::Multiplier),
            ("autobitlinear", "online") => None,
            ("autobitlinear", _) => return Err(mode.unsupported("unsupported_quantization")),
            _ => return Err(class.unsupported("unsupported_quantization")),
        };
        declaration.masters = declaration.convention.is_none();
        let listed = settings.at("modules_to_not_convert");
        let patterns: Vec<&str> = match listed.is_set() {
            true => listed.items().map(Node::require).collect::<Result<_>>()?,
            false => vec!["lm_head"],
        };
        if !patterns.is_empty() {
            let exempt = matcher(patterns).ok_or_else(|| listed.invalid("a list of patterns"))?;
            declaration.exempt = Some(exempt);
        }
        Ok(declaration)
    }

    /// Whether the layers round their activations, with one scale for each token.
    pub(crate) fn rounds_activations(&self) -> bool {
        self.masters || self.convention.is_some()
    }

    /// Whether the module that owns `tensor` is declared not to be ternary.
    pub(super) fn exempts(&self, tensor: &str) -> bool {
        let module = tensor.strip_suffix(".weight").unwrap_or(tensor);
        self.exempt.as_ref().is_some_and(|exempt| exempt.is_match(module))
    }
}

/// As in transformers, a pattern matches the start of a name as a regular expression, or its end
/// as plain text.
fn matcher<'a>(patterns: impl IntoIterator<Item = &'a str>) -> Option<Regex> {
    let either = |pattern| format!("^(?:{pattern})|{}$", regex_lite::escape(pattern));
    let pattern = patterns.into_iter().map(either).collect::<Vec<_>>().join("|");
    // Matching takes time in proportion to the pattern, for each tensor.
    regex_lite::RegexBuilder::new(&pattern).size_limit(1 << 20).build().ok()
}
