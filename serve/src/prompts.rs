//! A request's `prompt` or `messages`, as tokens.

use serde_json::{Value, json};
use tritpack_text::Message;

use crate::failure::{Failure, Outcome};
use crate::fields::Fields;
use crate::model::Model;

/// One prompt, as the client gave it.
pub(crate) enum Given {
    Text(String),
    Tokens(Vec<u32>),
}

impl Given {
    /// Takes `prompt`: a text, token ids, or a list of either.
    pub fn take_all(fields: &mut Fields) -> Outcome<Vec<Self>> {
        const EXPECTED: &str = "a text, a list of token ids, or a list of such prompts";
        let prompts = match fields.required("prompt", EXPECTED)? {
            Value::Array(items) if items.first().is_some_and(|item| !item.is_number()) => items,
            single => vec![single],
        };
        let read = |prompt| match prompt {
            Value::String(text) => Ok(Self::Text(text)),
            ids => serde_json::from_value(ids).map(Self::Tokens),
        };
        let prompts = prompts.into_iter().map(read).collect::<Result<_, _>>();
        prompts.map_err(|_| Failure::invalid("prompt", format_args!("must be {EXPECTED}")))
    }

    /// A text gets the start token that the model expects. Ids are taken as they are.
    pub fn tokens(&self, model: &Model) -> Outcome<Vec<u32>> {
        let tokens = match self {
            Self::Text(text) => model.tokenizer.encode_within(text, model.capacity.context),
            Self::Tokens(tokens) => Ok(tokens.clone()),
        };
        let checked =
            tokens.and_then(|tokens| model.capacity.check_prompt(&tokens).map(|()| tokens));
        checked.map_err(|error| Failure::refusal("prompt", &error))
    }
}

/// The turns of a chat: who speaks, and what is said.
pub(crate) struct Conversation(Vec<(&'static str, String)>);

impl Conversation {
    /// Takes `messages`.
    pub fn take(fields: &mut Fields) -> Outcome<Self> {
        let messages: Vec<Value> = fields.required("messages", "a list of messages")?;
        if messages.is_empty() {
            return Err(Failure::invalid("messages", "must have at least one message"));
        }
        let turn = |(place, message)| turn(Fields::of(&format!("messages[{place}]"), message)?);
        messages.into_iter().enumerate().map(turn).collect::<Outcome<_>>().map(Self)
    }

    /// The prompt that the model's template makes of it.
    pub fn tokens(&self, model: &Model) -> Outcome<Vec<u32>> {
        let messages: Vec<Message> =
            self.0.iter().map(|(role, content)| Message { role, content }).collect();
        let remedy = "change the messages, or write the prompt yourself for /v1/completions";
        let prompt = model.tokenizer.render_conversation(&messages);
        let tokens = prompt
            .map_err(|error| error.with_hint(remedy))
            .and_then(|prompt| model.tokenizer.encode_bare_within(&prompt, model.capacity.context))
            .and_then(|tokens| model.capacity.check_prompt(&tokens).map(|()| tokens));
        tokens.map_err(|error| Failure::refusal("messages", &error))
    }
}

fn turn(mut message: Fields) -> Outcome<(&'static str, String)> {
    let role = match message.required::<String>("role", "a text")?.as_str() {
        // `developer` is OpenAI's newer name for what templates know as `system`.
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        _ => {
            let rule = "is supported only as system, developer, user or assistant";
            return Err(Failure::unsupported(&message.name("role"), rule));
        }
    };
    const EXPECTED: &str = "a text, or a list of text parts";
    let name = message.name("content");
    let content = match message.required("content", EXPECTED)? {
        Value::String(text) => text,
        Value::Array(parts) => {
            let text = |(place, part)| text_of(Fields::of(&format!("{name}[{place}]"), part)?);
            parts.into_iter().enumerate().map(text).collect::<Outcome<Vec<_>>>()?.join("\n")
        }
        _ => return Err(Failure::invalid(&name, format_args!("must be {EXPECTED}"))),
    };
    // Clients send an answer back with the empty lists that their own types have added to it.
    message.only("annotations", json!([]))?;
    message.only("tool_calls", json!([]))?;
    message.finish()?;
    Ok((role, content))
}

fn text_of(mut part: Fields) -> Outcome<String> {
    part.only("type", "text")?;
    let text = part.required("text", "a text")?;
    part.finish()?;
    Ok(text)
}
