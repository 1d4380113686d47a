//! Turns a conversation into a prompt, as transformers' `apply_chat_template` does, and reads the
//! answer.

mod answer;
mod check;
mod conventions;
mod jinja;
mod messages;
mod quoting;
mod request;
#[cfg(test)]
mod request_tests;
#[cfg(test)]
mod tests;
mod tools;

use minijinja::Value;
use minijinja::value::{Serde, ValueKind};
use serde::Serialize;
use tritpack_ternary::{Code, Error, Result, Vocabulary};

pub use self::answer::{Parts, Reader};
pub use self::check::validate_templates;
pub(crate) use self::conventions::{Conventions, control_tag, said};
pub(crate) use self::quoting::Rendered;
pub use self::request::{Chat, Prepared, take_completion_grammar};
pub use self::tools::ToolCall;

/// The prompt that asks the model for the turn after `messages`, which is a list of maps.
///
/// `variables` is a map of what else the template gets, such as `tools` or `enable_thinking`, or
/// `()`. It overrides the special tokens and `add_generation_prompt`. Maps keep their order.
pub fn render_prompt(
    vocabulary: &Vocabulary,
    messages: impl Serialize,
    variables: impl Serialize,
) -> Result<String> {
    let context = context(special_tokens(vocabulary), messages, variables);
    let has_tools = context.get_attr("tools").is_ok_and(|tools| !tools.is_none());
    let for_tools = vocabulary.templates.iter().find(|(name, _)| has_tools && name == "tool_use");
    let Some(template) = for_tools.map(|(_, text)| text.as_str()).or(vocabulary.template()) else {
        let message = "the model has no chat template";
        return Err(Error::refused(Code::NoChatTemplate, message, jinja::HINT));
    };
    jinja::render(template, &context).map_err(|error| error.at("the chat template fails"))
}

/// A token that the model lacks is left undefined, which a template can tell from an empty text.
fn special_tokens(vocabulary: &Vocabulary) -> impl Iterator<Item = (&str, &str)> {
    let ids = [
        ("bos_token", vocabulary.bos.filter(|_| !vocabulary.hides_bos_from_templates)),
        ("eos_token", vocabulary.stops.first().copied()),
        ("unk_token", vocabulary.unknown),
        ("pad_token", vocabulary.padding),
    ];
    ids.into_iter().filter_map(|(name, id)| Some((name, &vocabulary.tokens[id? as usize])))
}

/// What transformers gives a template.
fn context<'a>(
    special_tokens: impl IntoIterator<Item = (&'a str, &'a str)>,
    messages: impl Serialize,
    variables: impl Serialize,
) -> Value {
    let messages = Value::from(Serde(messages));
    let messages: Value = messages.try_iter().into_iter().flatten().map(normalized).collect();
    let defaults = [
        ("add_generation_prompt", Value::from(true)),
        ("tools", Value::from(())),
        ("documents", Value::from(())),
    ];
    let tokens = special_tokens.into_iter().map(|(name, token)| (name, Value::from(token)));
    let defaults = defaults.into_iter().chain(tokens).map(|(name, value)| (name.into(), value));
    let given = entries(&Value::from(Serde(variables)));
    Value::from_pairs(defaults.chain(given).chain([("messages".into(), messages)]))
}

/// `message` without its nulls, and with its thoughts under the two names that templates read.
fn normalized(message: Value) -> Value {
    let mut fields = entries(&message);
    fields.retain(|(_, value)| !value.is_none());
    let field = |name| fields.iter().find(|(key, _)| key.as_str() == Some(name));
    let thoughts = ["reasoning_content", "thinking", "reasoning"].into_iter().find_map(field);
    if let Some((_, thoughts)) = thoughts.cloned() {
        fields.insert(0, ("thinking".into(), thoughts.clone()));
        fields.push(("reasoning_content".into(), thoughts));
    }
    Value::from_pairs(fields)
}

/// The keys and values of a map. Any other value has none.
fn entries(map: &Value) -> Vec<(Value, Value)> {
    let map = map.as_object().filter(|_| map.kind() == ValueKind::Map);
    map.and_then(|map| map.try_iter_pairs()).into_iter().flatten().collect()
}
