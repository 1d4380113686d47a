//! Renders a chat template as transformers does, with a bound on the work.

use std::io::{self, Write};

use minijinja::{Environment, ErrorKind, context};
use tritpack_ternary::{Error, Result, Vocabulary, limits};

/// Text that may grow only so far.
struct Bounded {
    text: Vec<u8>,
    limit: usize,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.text.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.text.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The prompt that asks the model to answer `message`.
pub(crate) fn render(vocabulary: &Vocabulary, message: &str) -> Result<String> {
    let hint = "leave out --chat, and write the prompt in the model's own form";
    let missing = || Error::refused("no_chat_template", "the model has no chat template", hint);
    // transformers' `generation` blocks only mark the assistant's text. Any block that always
    // renders does the same to white space.
    let mut template = vocabulary.template().ok_or_else(missing)?.to_owned();
    for open in ["{% ", "{%- "] {
        template = template.replace(&format!("{open}generation "), &format!("{open}if true "));
        template = template.replace(&format!("{open}endgeneration "), &format!("{open}endif "));
    }

    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_fuel(Some(limits::TEMPLATE_STEPS.max));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    let refusal = |reason: String| minijinja::Error::new(ErrorKind::InvalidOperation, reason);
    jinja.add_function("raise_exception", move |reason: String| Err::<(), _>(refusal(reason)));
    jinja.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|e| refusal(e.to_string()))
    });

    let token = |id: Option<u32>| id.map_or("", |id| &vocabulary.tokens[id as usize]);
    let variables = context! {
        messages => [context! { role => "user", content => message }],
        add_generation_prompt => true,
        tools => (),
        documents => (),
        bos_token => token(vocabulary.bos),
        eos_token => token(vocabulary.stops.first().copied()),
        unk_token => token(vocabulary.unknown),
        pad_token => token(vocabulary.padding),
    };
    let mut out =
        Bounded { text: Vec::new(), limit: message.len() + limits::TEMPLATE_BYTES.max as usize };
    let rendered = jinja
        .template_from_str(&template)
        .and_then(|t| t.render_captured_to(variables, &mut out).map(drop));
    rendered.map_err(|cause| {
        let (code, cause) = match cause.kind() {
            ErrorKind::OutOfFuel => (
                "limit_exceeded",
                format!("it takes more than the limit of {} steps", limits::TEMPLATE_STEPS.max),
            ),
            ErrorKind::WriteFailure => (
                "limit_exceeded",
                format!("it adds more than the limit of {} bytes", limits::TEMPLATE_BYTES.max),
            ),
            _ => ("invalid_chat_template", cause.to_string()),
        };
        Error::refused(code, format!("the chat template fails: {cause}"), hint)
    })?;
    Ok(String::from_utf8_lossy(&out.text).into_owned())
}
