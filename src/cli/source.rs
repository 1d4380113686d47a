//! The options that say how to read a source, which every command has.

use std::path::PathBuf;

use clap::Args;

use super::show::with_hint;
use crate::{Absmax, Absmean, Source};

/// The argument of `--absmean`.
#[derive(Clone, Copy)]
enum AbsmeanArgument {
    Auto,
    Rule(Absmean),
}

fn absmean(text: &str) -> Result<AbsmeanArgument, String> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(AbsmeanArgument::Auto);
    }
    with_hint(text).map(AbsmeanArgument::Rule)
}

#[derive(Args)]
#[group(skip)]
pub(super) struct SourceFlags {
    /// Round master weights by their mean magnitude: tensor (the default), tensor-bf16, row or a
    /// group size; auto tries every known rule on a text
    #[arg(long, value_name = "RULE", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "tensor", value_parser = absmean, help_heading = HEADING)]
    absmean: Option<AbsmeanArgument>,
    /// Round master weights, the embedding and the head by their largest magnitude, as ternary-qat
    /// does: tensor, row or a group size (128 by default)
    #[arg(long, value_name = "RULE", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "128", value_parser = with_hint::<Absmax>)]
    #[arg(conflicts_with = "absmean", help_heading = HEADING)]
    absmax: Option<Absmax>,
    #[command(flatten)]
    settings: SettingFlags,
}

/// The same without a rule, for where a file says which it was.
#[derive(Args)]
#[group(skip)]
pub(super) struct SettingFlags {
    /// Take the model not to depend on this unknown setting, or on its auto_map
    #[arg(long = "ignore-setting", value_name = "KEY", help_heading = HEADING)]
    pub ignored: Vec<String>,
    /// Take a checkpoint's tokenizer from this folder, GGUF or hf:owner/name
    #[arg(long, value_name = "SOURCE", help_heading = HEADING)]
    tokenizer: Option<PathBuf>,
}

const HEADING: &str = "Reading a source";

impl SourceFlags {
    pub fn source(&self, path: impl Into<PathBuf>) -> Source {
        let source = self.settings.source(path).absmax(self.absmax);
        match self.absmean {
            Some(AbsmeanArgument::Auto) => source.find_rule(true),
            Some(AbsmeanArgument::Rule(rule)) => source.absmean(rule),
            None => source,
        }
    }
}

impl SettingFlags {
    pub fn source(&self, path: impl Into<PathBuf>) -> Source {
        let source = self.ignored.iter().fold(Source::new(path), Source::ignore_setting);
        self.tokenizer.iter().fold(source, Source::tokenizer)
    }
}
