//! What transformers adds to Jinja2, and where Jinja2's Python values differ from minijinja's.

use std::fmt;

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};

use super::bounds::{is_stateful, pay_for_format};
use super::{invalid, json};

// The names of the filters that stand for operators. No template can spell them.
pub(super) const ITERATE: &str = "$iterate";
pub(super) const ADDENDS: &str = "$addends";
pub(super) const ATTRIBUTE: &str = "$attribute";
pub(super) const ITEM: &str = "$item";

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
    environment.add_filter("string", |value: Value| match value.kind() {
        ValueKind::String => value,
        _ => to_text(&value).into(),
    });
    environment.add_filter("format", |state: &State, pattern: &str, rest: Rest<ValueOrKwargs>| {
        let arguments = rest.into_values();
        pay_for_format(state, pattern, &arguments)?;
        format(FormatStyle::Printf, pattern, &arguments)
    });
    environment.add_filter("trim", |state: &mut State, value: &Value, signs: Option<Value>| {
        method(state, &to_text(value).into(), "strip", signs.as_slice())
    });
    environment.add_filter("indent", indent);
    environment.add_filter("e", escape);
    environment.add_filter("escape", escape);
    environment.add_filter(ADDENDS, addends);
    environment.add_filter(ATTRIBUTE, attribute);
    environment.add_filter(ITEM, |value: &Value, key: &str| match value.get_attr(key)? {
        missing if missing.is_undefined() => attribute(value, key),
        item => Ok(item),
    });
    // minijinja loops over none as over an empty list.
    environment.add_filter(ITERATE, |value: Value| match value.is_none() {
        true => Err(invalid("none is not iterable")),
        false => Ok(value),
    });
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

/// Jinja2's `indent`, which unlike minijinja's keeps a line break at the end.
fn indent(
    state: &State,
    text: &str,
    width: Option<usize>,
    first: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let width = width.or(options.get("width")?).unwrap_or(4);
    let first = first.or(options.get("first")?).unwrap_or(false);
    let blank = options.get::<Option<bool>>("blank")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut lines = Vec::new();
    for line in format!("{text}\n").lines() {
        state.consume_fuel(1 + width as u64 / 64)?;
        let is_indented = if lines.is_empty() { first } else { blank || !line.is_empty() };
        lines.push(" ".repeat(if is_indented { width } else { 0 }) + line);
    }
    Ok(lines.join("\n"))
}

/// MarkupSafe's `escape`.
fn escape(value: &Value) -> Value {
    if value.is_safe() {
        return value.clone();
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    let replace = |text: String, (sign, entity)| text.replace(sign, entity);
    Value::from_safe_string(entities.into_iter().fold(to_text(value), replace))
}

/// The operands of `+`, the top of the stack first. In Python, adding a text to one that is marked
/// `safe` escapes it, even where nothing else is escaped.
fn addends(left: Value, right: Value) -> Vec<Value> {
    let are_texts = left.as_str().and(right.as_str()).is_some();
    match are_texts && (left.is_safe() || right.is_safe()) {
        true => vec![escape(&right), escape(&left)],
        false => vec![right, left],
    }
}

/// Whether `name` is a method of Python's `dict` that the sandbox lets a template see.
pub(super) fn is_dict_method(name: &str) -> bool {
    matches!(name, "items" | "keys" | "values" | "get" | "copy")
}

/// `value.name`, where that is a dict's method before it is a key. JSON schemas have `items`.
fn attribute(value: &Value, name: &str) -> Result<Value, Error> {
    if value.kind() != ValueKind::Map || is_stateful(value) {
        return value.get_attr(name);
    }
    Ok(Value::from_function(|| -> Result<Value, Error> {
        Err(invalid("calling a method apart from its dict is not supported"))
    }))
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
    // Python also counts the four separator characters of ASCII as white space.
    let is_space = |c: char| c.is_whitespace() || ('\x1c'..='\x1f').contains(&c);
    match (value.as_str(), name, arguments) {
        (Some(text), "strip", []) => return Ok(text.trim_matches(is_space).into()),
        (Some(text), "lstrip", []) => return Ok(text.trim_start_matches(is_space).into()),
        (Some(text), "rstrip", []) => return Ok(text.trim_end_matches(is_space).into()),
        (Some(pattern), "format", _) => pay_for_format(state, pattern, arguments)?,
        _ => {}
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)
}
