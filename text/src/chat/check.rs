//! Checks the chat templates of a file that is about to be written.

use serde_json::json;
use tritpack_ternary::{Code, Error, ErrorKind, Model, Result, Vocabulary, Warning};

use super::{context, jinja, special_tokens};

/// The special tokens that transformers hands a template, and GGUF engines do not.
const UNKNOWN_TO_ENGINES: [&str; 5] =
    ["unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// Refuses a template among the `--set` `keys` that gives no prompt, and warns of each of the
/// source's own that cannot be read. Such a one fails in the source as it does in the file.
pub fn validate_templates(model: &Model, keys: &[(String, String)]) -> Result<Vec<Warning>> {
    let vocabulary = model.vocabulary().ok();
    for (key, template) in keys.iter().filter(|(key, _)| key.starts_with("tokenizer.chat_template"))
    {
        check_requested(key, template, vocabulary)?;
    }
    vocabulary.map_or(Ok(Vec::new()), syntax_warnings)
}

/// A warning for each template of `vocabulary` that cannot be read.
fn syntax_warnings(vocabulary: &Vocabulary) -> Result<Vec<Warning>> {
    let mut warnings = Vec::new();
    for (name, template) in &vocabulary.templates {
        if let Err(error) = refusal_or_fault(jinja::unset_variables(template, &[]))? {
            let place =
                if name == "default" { "chat_template.jinja or `chat_template`" } else { name };
            let message = format!("the chat template ({place:.100}) cannot be read: {error}");
            warnings.push(Warning::new(Code::InvalidChatTemplate, message));
        }
    }
    Ok(warnings)
}

/// The inner error is the template's, and the outer one the system's.
fn refusal_or_fault<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(error) if error.kind() != ErrorKind::Refused => Err(error),
        outcome => Ok(outcome),
    }
}

fn check_requested(key: &str, template: &str, vocabulary: Option<&Vocabulary>) -> Result<()> {
    let refusal = |cause: String, remedy: &str| {
        let message = format!("the template that `{key:.100}` is set to {cause}");
        let hint = format!("{remedy}; for the template in a file, write `--set {key:.100}=@FILE`");
        Error::refused(Code::InvalidChatTemplate, message, hint)
    };
    let fails = |error: Error| refusal(format!("does not render: {error}"), "correct it");
    let unset = refusal_or_fault(jinja::unset_variables(template, &UNKNOWN_TO_ENGINES))?;
    if let Some(name) = unset.map_err(fails)?.first() {
        let cause = format!("reads `{name}`, which engines do not define");
        return Err(refusal(cause, "write the token's text in its place"));
    }
    // A template may insist on a system message, and one with a name on tools or documents.
    let is_named = key != "tokenizer.chat_template";
    let mut first_failure = None;
    for (has_system, has_tools) in [(false, false), (true, false), (true, is_named)] {
        let prompt = |question| {
            refusal_or_fault(sample_prompt(template, vocabulary, question, has_system, has_tools))
        };
        let failure = match (prompt("Who are you?")?, prompt("Tell me a story.")?) {
            (Ok(one), Ok(other)) if one != other => return Ok(()),
            (Ok(_), Ok(_)) => {
                refusal("drops the user's message".into(), "have it write `messages`")
            }
            (Err(error), _) | (_, Err(error)) => fails(error),
        };
        first_failure.get_or_insert(failure);
    }
    first_failure.map_or(Ok(()), Err)
}

fn sample_prompt(
    template: &str,
    vocabulary: Option<&Vocabulary>,
    question: &str,
    has_system: bool,
    has_tools: bool,
) -> Result<String> {
    let system = has_system.then(|| json!({ "role": "system", "content": "Be brief." }));
    let messages: Vec<_> =
        system.into_iter().chain([json!({ "role": "user", "content": question })]).collect();
    let parameters = json!({ "type": "object", "properties": {}, "required": [] });
    let function = json!({ "name": "time", "description": "The time", "parameters": parameters });
    let variables = has_tools.then(|| {
        json!({
            "tools": [{ "type": "function", "function": function }],
            "documents": [{ "title": "A note", "text": "It is late." }],
        })
    });
    // Without a vocabulary that is understood, engines still define these two.
    let tokens = vocabulary.map_or(vec![("bos_token", "<s>"), ("eos_token", "</s>")], |known| {
        special_tokens(known).collect()
    });
    jinja::render(template, &context(tokens, messages, variables))
}
