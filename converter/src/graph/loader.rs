//! A checkpoint's model is what its own loader computes: transformers, or mlx-lm.

use std::path::Path;

use serde_json::Value;
use tritpack_ternary::{Class, Code, Error, MlxClass, Pairing, Result, Warning};

use super::{Graph, class, keys, rope};
use crate::json::{Node, is_present};

const TRADITIONAL_ROPE: &str = "rope_traditional";
/// The start of the repositories whose configs name code that they do not have.
const WITHOUT_CODE: &str = "microsoft/bitnet-b1.58-2B-4T";

/// The program that a checkpoint was saved for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Loader {
    Transformers,
    Mlx,
}

impl Loader {
    /// The loader of a checkpoint with `config`, whose weights may be marked as `saved_by_mlx`.
    pub(crate) fn of(config: Node, saved_by_mlx: bool) -> Self {
        let has_codes = config.at("quantization").at("bits").is_set();
        if has_codes || saved_by_mlx { Self::Mlx } else { Self::Transformers }
    }

    /// Whether it has `class` without code from a model's repository.
    pub(crate) fn has(self, class: &Class) -> bool {
        match self {
            Self::Transformers => class.in_transformers,
            Self::Mlx => class.mlx.is_some(),
        }
    }

    /// How it departs from transformers' reading of `class`, if it does.
    pub(crate) fn mlx_class(self, class: &Class) -> Option<MlxClass> {
        class.mlx.filter(|_| self == Self::Mlx)
    }

    /// The graph that it makes of `config`, which is in `folder`.
    pub(crate) fn graph(
        self,
        folder: &Path,
        config: Node,
        warnings: &mut Vec<Warning>,
    ) -> Result<Graph> {
        let class = class::of(config)?;
        let mlx = self.mlx_class(class);
        let reads_pairing = mlx.is_some_and(|mlx| mlx.has_traditional_rope);
        let is_honoured = |key: &str| reads_pairing && key == TRADITIONAL_ROPE;
        keys::review(config, class::family(class, config)?, is_honoured, warnings)?;
        warnings.extend(self.own_code(folder, config).filter(|_| self.has(class)));

        let mut graph = Graph::read(config)?;
        if let Some(key) = self.misread_key(config)? {
            let message = format!(
                "mlx-lm's `{}` reads `{key}` in `{}` otherwise than transformers, so the two \
                 compute different models",
                class.model_type, config.file
            );
            let hint = format!(
                "write the setting as both read it, such as `rope_theta` and `rope_scaling` for \
                 `rope_parameters`; or set `{key}` to null, for mlx-lm's model"
            );
            return Err(Error::refused(Code::UnsupportedSetting, message, hint));
        }
        if reads_pairing && config.at(TRADITIONAL_ROPE).get_or(false)? {
            graph.settings.rope.pairing = Pairing::Adjacent;
        }
        Ok(graph)
    }

    /// The first key of `config` for which its model is not that of transformers.
    pub(crate) fn misread_key(self, config: Node) -> Result<Option<&'static str>> {
        let Some(mlx) = self.mlx_class(class::of(config)?) else { return Ok(None) };
        // mlx-lm takes LongRoPE's long factors for a text of any length.
        let scaling = rope::settings(config);
        if scaling.at("short_factor").value != scaling.at("long_factor").value {
            return Ok(Some("short_factor"));
        }
        let meaning = |config: Node| {
            let Graph { family, settings, rope_divisors } = Graph::read(config)?;
            let divisors = rope_divisors.iter().map(|divisors| divisors.values());
            Ok::<_, Error>((family, settings, divisors.collect::<Result<Vec<_>>>()?))
        };
        let expected = meaning(config)?;
        // The config is changed key by key into what mlx-lm sees of it.
        let mut seen = config.value.clone();
        let base = config.at("rope_theta").get_or(mlx.rope_base)?;
        let ignored = mlx.ignores.iter().map(|&key| (key, Value::Null));
        let default = mlx.ignores.contains(&"rope_theta").then_some(mlx.rope_base);
        for (key, value) in ignored.chain([("rope_theta", default.unwrap_or(base).into())]) {
            seen[key] = value;
            if meaning(Node::root(config.file, &seen)).ok().as_ref() != Some(&expected) {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    /// Tells of code that it would run in place of its own class.
    fn own_code(self, folder: &Path, config: Node) -> Option<Warning> {
        let key = match self {
            Self::Transformers => "auto_map",
            Self::Mlx => "model_file",
        };
        let mut files = code_files(config).filter(|(setting, _)| *setting == key);
        let (_, file) =
            files.find(|(_, file)| is_remote(file) || is_present(&folder.join(file)))?;
        let message = format!(
            "`{key}` in `{}` puts the code in `{file:.100}` in place of the model's class, and \
             that may compute anything",
            config.file
        );
        Some(Warning::unless_ignored(key, message))
    }
}

/// Whether transformers would fetch `file` from another repository.
fn is_remote(file: &str) -> bool {
    file.contains("--")
}

/// The Python files that `config` names for its model, each with the key that does.
pub(crate) fn code_files(config: Node<'_>) -> impl Iterator<Item = (&'static str, String)> {
    let classes = config.at("auto_map").members();
    let classes =
        classes.filter(|class| class.key == "AutoConfig" || class.key.starts_with("AutoModel"));
    let modules = classes.filter_map(|class| {
        // A reference is `module.Class`, after `owner/name--` if it was saved from another repository.
        let (module, _) = class.value.as_str()?.rsplit_once('.')?;
        let module = module
            .strip_prefix(WITHOUT_CODE)
            .and_then(|rest| rest.rsplit("--").next())
            .unwrap_or(module);
        Some(("auto_map", format!("{module}.py")))
    });
    modules.chain(config.at("model_file").value.as_str().map(|file| ("model_file", file.into())))
}
