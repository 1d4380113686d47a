//! What transformers adds to Jinja2, and where Jinja2's Python values differ from minijinja's.

use std::fmt;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, State, Value};

use super::bounds::Size;
use super::{invalid, json};

/// The message of a template's own `raise_exception`.
#[derive(Debug)]
pub(super) struct Raised(pub(super) String);

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Raised {}

pub(super) fn install(environment: &mut Environment) {
    environment.add_function("raise_exception", |message: &Value| -> Result<Value, Error> {
        Err(invalid("the template raises").with_source(Raised(message.to_string())))
    });
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", json::tojson);
    environment.add_filter("string", |value: &Value| to_text(value));
    environment.set_formatter(|output, _, value| Ok(output.write_str(&to_text(value))?));
    environment.set_unknown_method_callback(method);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Seq | Map | String | Undefined)
    });
    // Jinja2 has none of these, or prints something else.
    for filter in ["bool", "chain", "lines", "pprint", "split", "zip"] {
        environment.remove_filter(filter);
    }
    environment.remove_global("debug");
}

/// `value` as Python's `str` gives it. minijinja writes very large and very small floats in full.
pub(super) fn to_text(value: &Value) -> String {
    let is_float = value.is_number() && !value.is_integer();
    let Some(number) = is_float.then(|| f64::try_from(value.clone()).ok()).flatten() else {
        return value.to_string();
    };
    // Rust's debug form changes to an exponent at the same sizes as Python.
    let text = format!("{number:?}").to_lowercase();
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

fn strftime_now(state: &State, pattern: &str) -> Result<String, Error> {
    // A field may be padded to 255 characters.
    state.consume_fuel(4 * pattern.matches('%').count() as u64 + pattern.len() as u64 / 64)?;
    jiff::fmt::strtime::format(pattern, &jiff::Zoned::now())
        .map_err(|cause| invalid(cause.to_string()))
}

fn method(
    state: &mut State,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    if let ("format", Some(pattern)) = (name, value.as_str()) {
        // Each field may print any of the arguments, and minijinja charges only afterwards.
        let size = Size::within_fuel(state, &arguments.iter().cloned().collect())?;
        state.consume_fuel(pattern.matches('{').count() as u64 * size.printing_cost())?;
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)
}
