//! Turns a conversation into a prompt, as transformers' `apply_chat_template` does.

mod jinja;
#[cfg(test)]
mod tests;

use tritpack_ternary::{Code, Error, Result, Vocabulary, Warning};

use self::jinja::Input;

const HINT: &str = "leave out --chat, and write the prompt in the model's own form";

/// One turn of a conversation.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// Who speaks: usually `system`, `user` or `assistant`.
    pub role: &'a str,
    /// What is said.
    pub content: &'a str,
}

/// The prompt that asks the model to answer a user's `message`.
pub(crate) fn render(vocabulary: &Vocabulary, message: &str) -> Result<String> {
    render_conversation(vocabulary, &[Message { role: "user", content: message }])
}

/// The prompt that asks the model for the turn after `messages`.
pub(crate) fn render_conversation(vocabulary: &Vocabulary, messages: &[Message]) -> Result<String> {
    let missing = || Error::refused(Code::NoChatTemplate, "the model has no chat template", HINT);
    let template = vocabulary.template().ok_or_else(missing)?;
    let special_tokens = [
        ("bos_token", vocabulary.bos.filter(|_| !vocabulary.hides_bos_from_templates)),
        ("eos_token", vocabulary.stops.first().copied()),
        ("unk_token", vocabulary.unknown),
        ("pad_token", vocabulary.padding),
    ];
    // A token that the model lacks is undefined, which a template can tell from an empty text.
    let special_tokens = special_tokens
        .into_iter()
        .filter_map(|(name, id)| Some((name, vocabulary.tokens[id? as usize].as_str())));
    jinja::render(template, &variables(messages, special_tokens))
        .map_err(|error| error.at("the chat template fails").with_hint(HINT))
}

/// The prompt that asks the model for the turn after these roles and contents.
pub fn render_turns<'a>(
    vocabulary: &Vocabulary,
    turns: impl Iterator<Item = (&'a str, &'a str)>,
) -> Result<String> {
    let messages: Vec<_> = turns.map(|(role, content)| Message { role, content }).collect();
    render_conversation(vocabulary, &messages)
}

/// A warning for each template of `vocabulary` that cannot be read.
pub fn check_templates(vocabulary: &Vocabulary) -> Vec<Warning> {
    let check = |(name, template): &(String, String)| {
        let error = jinja::check_syntax(template).err()?;
        let place = if name == "default" { "chat_template.jinja or `chat_template`" } else { name };
        let message = format!("the chat template ({place:.100}) cannot be read: {error}");
        Some(Warning::new(Code::InvalidChatTemplate, message))
    };
    vocabulary.templates.iter().filter_map(check).collect()
}

/// What transformers gives a template.
fn variables<'a>(
    messages: &[Message<'a>],
    special_tokens: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Vec<(&'a str, Input<'a>)> {
    let messages = messages.iter().map(|&Message { role, content }| {
        Input::Dict(vec![("role", Input::Text(role)), ("content", Input::Text(content))])
    });
    let mut variables = vec![
        ("messages", Input::List(messages.collect())),
        ("add_generation_prompt", Input::Bool(true)),
        ("tools", Input::None),
        ("documents", Input::None),
    ];
    variables.extend(special_tokens.into_iter().map(|(name, token)| (name, Input::Text(token))));
    variables
}
