//! `modules_to_not_convert`, matched as transformers' `should_convert_module` matches it.
//!
//! An entry covers a module if the module's name ends with it, or if, as a regular expression, it
//! matches the start of the name up to a boundary between modules. So `model.layers.1` covers
//! layer 1 and not layer 10.

use regex_lite::{Regex, RegexBuilder};
use tritpack_ternary::Result;

use crate::json::Node;

/// Matching takes time in proportion to the pattern, for each tensor, so its size is bounded.
const MAX_PATTERN_BYTES: usize = 1 << 20;

/// The modules that stay as they are.
#[derive(Default)]
pub(super) struct Exemptions(Option<Patterns>);

struct Patterns {
    /// Matches a name that an entry ends, or starts up to a full stop.
    name: Regex,
    /// Matches a start of a name that includes its full stop.
    start: Regex,
}

impl Exemptions {
    /// What transformers exempts where there is no list.
    pub(super) fn head() -> Self {
        Self::of(&["lm_head"]).expect("this pattern is valid")
    }

    pub(super) fn read(list: Node) -> Result<Self> {
        let entries: Vec<&str> = list.items().map(Node::require).collect::<Result<_>>()?;
        Self::of(&entries).map_err(|_| list.invalid("a list of patterns"))
    }

    fn of(entries: &[&str]) -> Result<Self, regex_lite::Error> {
        if entries.is_empty() {
            return Ok(Self::default());
        }
        let any = |pattern: fn(&str) -> String| {
            let alternatives: Vec<String> = entries.iter().map(|entry| pattern(entry)).collect();
            RegexBuilder::new(&alternatives.join("|")).size_limit(MAX_PATTERN_BYTES).build()
        };
        let name = any(|entry| format!(r"^(?:{entry})(?:\.|$)|{}$", regex_lite::escape(entry)))?;
        let start = any(|entry| format!("^(?:{entry})$"))?;
        Ok(Self(Some(Patterns { name, start })))
    }

    pub(super) fn cover(&self, module: &str) -> bool {
        let Some(patterns) = &self.0 else { return false };
        let mut starts = module.match_indices('.').map(|(stop, _)| &module[..=stop]);
        patterns.name.is_match(module) || starts.any(|start| patterns.start.is_match(start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answers are those of transformers 5.27.1.
    #[test]
    fn an_entry_covers_whole_modules() {
        let modules = ["model.layers.1.mlp.gate", "model.layers.10.mlp.gate_proj", "lm_head"];
        for (entry, expected) in [
            ("model.layers.1", [true, false, false]),
            ("model.layers.1.", [true, true, false]),
            (r"model\.layers\.1\.", [true, false, false]),
            ("model.layers.*", [true, true, false]),
            (".*mlp.gate", [true, false, false]),
            ("gate_proj", [false, true, false]),
            ("layers.1", [false, false, false]),
            ("lm", [false, false, false]),
            ("head", [false, false, true]),
        ] {
            let exemptions = Exemptions::of(&[entry]).unwrap();
            assert_eq!(modules.map(|module| exemptions.cover(module)), expected, "{entry}");
        }
    }
}
