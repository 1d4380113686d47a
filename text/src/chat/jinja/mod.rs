//! Jinja as transformers sets it up: Jinja2's immutable sandbox, with Python's values.
//!
//! A template comes with a model, so it is a stranger's program, and one character that it renders
//! differently gives other tokens. The Jinja crates neither have Python's values nor let a caller
//! bound what an operator builds. Here every step, every byte and every level of nesting is paid
//! for out of one [`Budget`] before it is taken. What is not implemented is refused by name.

mod access;
mod budget;
mod filters;
mod format;
mod interpreter;
mod lexer;
mod methods;
mod operators;
mod parser;
mod predicates;
mod print;
mod strings;
mod syntax;
mod value;

use std::thread;

use tritpack_ternary::{Code, Error, Result, limits};

use self::budget::Budget;
use self::interpreter::Interpreter;
use self::value::{Kind, Value};

/// Holds `limits::TEMPLATE_DEPTH` levels of the parser or the interpreter, even unoptimized.
const STACK_BYTES: usize = 32 << 20;

/// The value of a variable that a template is given.
pub(super) enum Input<'a> {
    None,
    Bool(bool),
    Text(&'a str),
    List(Vec<Input<'a>>),
    Dict(Vec<(&'a str, Input<'a>)>),
}

impl Input<'_> {
    fn text_bytes(&self) -> usize {
        match self {
            Self::None | Self::Bool(_) => 0,
            Self::Text(text) => text.len(),
            Self::List(items) => items.iter().map(Self::text_bytes).sum(),
            Self::Dict(entries) => entries.iter().map(|(_, value)| value.text_bytes()).sum(),
        }
    }

    fn to_value(&self, budget: &Budget) -> Result<Value> {
        match self {
            Self::None => Ok(Value::None),
            Self::Bool(flag) => Ok(Value::Bool(*flag)),
            Self::Text(text) => budget.string(text),
            Self::List(items) => {
                budget.sequence(Kind::List, items.iter().map(|item| item.to_value(budget)))
            }
            Self::Dict(entries) => budget.dict(
                entries
                    .iter()
                    .map(|(key, value)| Ok((budget.string(key)?, value.to_value(budget)?))),
            ),
        }
    }
}

/// Renders `source`.
pub(super) fn render(source: &str, variables: &[(&str, Input)]) -> Result<String> {
    with_deep_stack(|| render_here(source, variables))
}

/// Refuses `source` if it is not a template, whatever it is given.
pub(super) fn check_syntax(source: &str) -> Result<()> {
    with_deep_stack(|| {
        let budget = Budget::new(0);
        parser::parse(lexer::tokens(source, &budget)?, &budget).map(drop)
    })
}

/// Does `work` on a thread of its own, so that the caller's stack may have any size.
fn with_deep_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let thread = thread.map_err(|cause| {
            Error::fault(Code::Io, format!("cannot start a thread: {cause}"), "free some memory")
        })?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn render_here(source: &str, variables: &[(&str, Input)]) -> Result<String> {
    let input_bytes = variables.iter().map(|(_, input)| input.text_bytes()).sum();
    let budget = Budget::new(input_bytes);
    let template = parser::parse(lexer::tokens(source, &budget)?, &budget)?;
    let mut interpreter = Interpreter::new(&budget);
    for (name, input) in variables {
        interpreter.define(name, input.to_value(&budget)?);
    }
    let text = interpreter.render(&template)?;
    let most = limits::TEMPLATE_BYTES.max;
    if text.len().saturating_sub(input_bytes) as u64 > most {
        return Err(budget::exceeded(format!("it adds more than the limit of {most} bytes")));
    }
    Ok(text)
}

/// The error for what Jinja2 raises. The caller knows the remedy.
fn invalid(message: impl Into<String>) -> Error {
    Error::refused(Code::InvalidChatTemplate, message, "")
}

/// The error for what Jinja2 renders and this module does not.
fn unsupported(what: impl std::fmt::Display) -> Error {
    invalid(format!("{what} is not supported"))
}
