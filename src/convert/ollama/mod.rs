//! The Modelfile that `ollama create` reads: the GGUF, its sampling defaults, its stop tokens and
//! its chat template, as a Go template. ollama's built-in renderers are never named: Qwen3.5's skips
//! a message of a role that it does not know, and differs from the model's template after a call.
//!
//! ollama's parser has no escapes, so a text that it cannot quote is never put into the file.

mod format;
mod go;
mod parts;
mod request;
mod text;
mod tools;

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use tritpack_ternary::json::decimal;
use tritpack_ternary::{Code, Model, Value, Vocabulary};

use self::format::ChatFormat;
use self::request::{Request, Role, is_refusal};
use crate::{Error, Result, Warning};

const NAME: &str = "Modelfile";

/// ollama's parameters with their keys under `general.sampling.`, which ollama does not read.
const SAMPLING: [(&str, &str); 6] = [
    ("temperature", "temp"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repeat_penalty", "penalty_repeat"),
    ("repeat_last_n", "penalty_last_n"),
];

/// Its parameters that have no such key. A file has them among its source's generation settings.
const PENALTIES: [&str; 2] = ["presence_penalty", "frequency_penalty"];

/// A Modelfile that is yet to be written.
pub(super) struct Modelfile {
    gguf: PathBuf,
    /// Whether the same run writes other models into its folder.
    is_one_of_several: bool,
    pub text: String,
    /// Where ollama will not chat as the source does.
    pub warnings: Vec<Warning>,
}

impl Modelfile {
    /// The Modelfile for `model`, beside its file `gguf`.
    pub(super) fn new(model: &Model, gguf: &Path, is_one_of_several: bool) -> Result<Self> {
        let text = from(gguf)?;
        let mut modelfile =
            Self { gguf: gguf.to_owned(), is_one_of_several, text, warnings: Vec::new() };
        modelfile.add_sampling(model)?;
        if let Ok(vocabulary) = model.vocabulary() {
            modelfile.add_stops(vocabulary);
            modelfile.add_template(vocabulary)?;
        }
        Ok(modelfile)
    }

    /// `Modelfile`, which ollama looks for by itself. Where that is another model's by now, and so
    /// starts with another `FROM`, the name of the GGUF goes before it.
    pub(super) fn path(&self) -> Result<PathBuf> {
        let usual = self.gguf.with_file_name(NAME);
        let from = self.text.split_inclusive('\n').next().unwrap_or_default().as_bytes();
        let is_ours = || {
            let mut start = Vec::new();
            if usual.metadata()?.is_file() {
                File::open(&usual)?.take(from.len() as u64).read_to_end(&mut start)?;
            }
            std::io::Result::Ok(start == from)
        };
        let is_free = match is_ours() {
            Ok(is_ours) => is_ours,
            Err(cause) if cause.kind() == ErrorKind::NotFound => !usual.is_symlink(),
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => false,
            Err(cause) => return Err(Error::io("read", &usual, &cause)),
        };
        Ok(if is_free && !self.is_one_of_several { usual } else { self.gguf.with_extension(NAME) })
    }

    fn warn(&mut self, code: Code, message: impl Into<String>) {
        self.warnings.push(Warning::new(code, message));
    }

    fn add_sampling(&mut self, model: &Model) -> Result<()> {
        let keys = model.metadata.as_deref().unwrap_or(&model.card);
        for (parameter, key) in SAMPLING {
            let value = match keys.value(&format!("general.sampling.{key}")) {
                Some(Value::F32(real)) if real.is_finite() => real.to_string(),
                Some(Value::I32(count)) => count.to_string(),
                Some(Value::U32(count)) => count.to_string(),
                // ollama 0.24 would apply a penalty of 1.1, and later versions none.
                _ if parameter == "repeat_penalty" => "1".to_owned(),
                _ => continue,
            };
            self.text += &format!("PARAMETER {parameter} {value}\n");
        }
        let settings = tritpack_converter::generation_settings(keys, decimal)?;
        for parameter in PENALTIES {
            if let Some(value) = settings[parameter].as_f64() {
                self.text += &format!("PARAMETER {parameter} {value}\n");
            }
        }
        Ok(())
    }

    fn add_stops(&mut self, vocabulary: &Vocabulary) {
        let mut lost = Vec::new();
        for (place, &id) in vocabulary.stops.iter().enumerate() {
            let token = &vocabulary.tokens[id as usize];
            // Other tokens are spelled in the vocabulary's own alphabet, and not as they print.
            let is_its_text = vocabulary.kinds[id as usize].is_added() || token.is_ascii();
            match quoted(token).filter(|_| is_its_text) {
                Some(stop) => self.text += &format!("PARAMETER stop {stop}\n"),
                // ollama knows the first stop token by its id too.
                None if place == 0 => {}
                None => lost.push(format!("`{token:.100}` ({id})")),
            }
        }
        if !lost.is_empty() {
            let lost = tritpack_ternary::text::list(lost, "or");
            let message = format!("a Modelfile cannot spell {lost}, so ollama may not stop there");
            self.warn(Code::StopTokenLost, message);
        }
    }

    fn add_template(&mut self, vocabulary: &Vocabulary) -> Result<()> {
        if vocabulary.template().is_none() {
            let message = "the model has no chat template, so the Modelfile has no TEMPLATE and \
                           ollama passes a prompt on as it is";
            self.warn(Code::NoOllamaTemplate, message);
            return Ok(());
        }
        let mut format = ChatFormat::of(vocabulary).map_err(|error| {
            if !is_refusal(&error) {
                return error;
            }
            let message = format!(
                "ollama would chat with another prompt, since tritpack can write no Go template \
                 that renders as the model's does: {error}"
            );
            let hint = "give it a plainer template with --set tokenizer.chat_template=@FILE, or \
                        pass --format f16 in place of --for and write the Modelfile yourself";
            Error::refused(Code::NoOllamaTemplate, message, hint)
        })?;
        // ollama tokenizes the prompt as it does a plain text, so it adds these tokens itself.
        let bos = vocabulary.bos.filter(|_| vocabulary.add_bos);
        let bos = bos.map(|id| &vocabulary.tokens[id as usize]);
        if bos.is_some_and(|bos| !format.strip_start(bos)) || vocabulary.add_eos {
            let message = "ollama puts the tokenizer's start or end token around a chat prompt, \
                           which the source's template does not";
            self.warn(Code::EngineTokenizesOtherwise, message);
        }
        if !format.takes_system() {
            let message =
                "the chat template takes no system message, so ollama passes one on as the user's";
            self.warn(Code::EngineCaveat, message);
        }
        self.warn_of_differences(vocabulary, &format)?;
        self.text += &format!("TEMPLATE \"\"\"{}\"\"\"\n", go::template(&format));
        if let Some(tools) = &format.tools {
            self.text += &format!("PARSER {}\n", tools.syntax.parser(format.thinks()));
        }
        Ok(())
    }

    fn warn_of_differences(&mut self, vocabulary: &Vocabulary, format: &ChatFormat) -> Result<()> {
        let mentions = |word| vocabulary.template().is_some_and(|template| template.contains(word));
        let prompt = |think| Request { think, ..Request::of(&[Role::User]) }.render(vocabulary);
        for (applies, message) in [
            (mentions("strftime_now"), "may tell the date, which in the Modelfile stays today's"),
            (
                mentions("tools") && format.tools.is_none(),
                "takes tools, which the Modelfile does not",
            ),
            (
                mentions("enable_thinking") && !format.has_switch(),
                "has a switch for thinking, which the Modelfile leaves at its default",
            ),
            (
                format.has_switch() && prompt(None)? != prompt(Some(true))?,
                "thinks only on request, and ollama unless it is given `think: false`",
            ),
        ] {
            if applies {
                self.warn(Code::EngineCaveat, format!("the chat template {message}"));
            }
        }
        Ok(())
    }
}

/// The line that names the file `gguf`, which is beside the Modelfile.
fn from(gguf: &Path) -> Result<String> {
    let name = gguf.file_name().and_then(|name| name.to_str());
    let from = name.and_then(|name| quoted(&format!("./{name}"))).ok_or_else(|| {
        let message = format!("a Modelfile cannot name the file `{}`", gguf.display());
        Error::refused(Code::InvalidPath, message, "give -o a plainer name that ends in .gguf")
    })?;
    Ok(format!("FROM {from}\n"))
}

/// `text` as a value in a Modelfile, unless ollama would read something else.
fn quoted(text: &str) -> Option<String> {
    let is_plain = |c: char| c == ' ' || !(c == '"' || c.is_control() || c.is_whitespace());
    (!text.is_empty() && text.chars().all(is_plain)).then(|| format!("\"{text}\""))
}
