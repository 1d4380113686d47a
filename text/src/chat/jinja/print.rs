//! Values as text: Python's `str`, `repr` and `json.dumps`.

use std::rc::Rc;

use tritpack_ternary::Result;

use super::budget::{Budget, Text};
use super::value::{Arguments, Kind, Value, flag, given};
use super::{invalid, operators, unsupported};

/// `str(value)`, paid for as read once.
pub(super) fn to_text(budget: &Budget, value: &Value) -> Result<Rc<str>> {
    if let Value::Text(text) = value {
        return budget.spend(text.len()).map(|()| text.clone());
    }
    let mut out = budget.text();
    write(&mut out, value)?;
    Ok(out.into_string().into())
}

/// Writes `str(value)`.
pub(super) fn write(out: &mut Text, value: &Value) -> Result<()> {
    match value {
        Value::Undefined(_) => Ok(()),
        Value::Text(text) | Value::Markup(text) => out.push(text),
        _ => write_repr(out, value),
    }
}

pub(super) fn write_repr(out: &mut Text, value: &Value) -> Result<()> {
    let write_items = |out: &mut Text, items: &[Value]| {
        items.iter().enumerate().try_for_each(|(place, item)| {
            out.push(if place > 0 { ", " } else { "" })?;
            write_repr(out, item)
        })
    };
    match value {
        Value::Undefined(_) => out.push("Undefined"),
        Value::None => out.push("None"),
        Value::Bool(flag) => out.push(if *flag { "True" } else { "False" }),
        Value::Int(number) => out.push(&number.to_string()),
        Value::Float(number) => out.push(&float(*number)),
        Value::Text(text) => write_quoted(out, text),
        Value::Sequence(list) if !matches!(list.kind, Kind::Range | Kind::Generator) => {
            let (opening, closing) = match list.kind {
                Kind::Tuple => ("(".into(), if list.items.len() == 1 { ",)" } else { ")" }),
                Kind::View(name) => (format!("{name}(["), "])"),
                _ => ("[".into(), "]"),
            };
            out.push(&opening)?;
            write_items(out, &list.items)?;
            out.push(closing)
        }
        Value::Dict(dict) => {
            out.push("{")?;
            for (place, (key, value)) in dict.entries.iter().enumerate() {
                out.push(if place > 0 { ", " } else { "" })?;
                write_repr(out, key)?;
                out.push(": ")?;
                write_repr(out, value)?;
            }
            out.push("}")
        }
        // For most of these Python prints an address.
        _ => Err(unsupported(format!("printing a value of type {}", value.type_name()))),
    }
}

/// The shortest digits that read back as `number`, with an exponent where Python has one.
fn float(number: f64) -> String {
    let scientific = format!("{number:e}");
    let Some((digits, exponent)) = scientific.split_once('e') else {
        return scientific.to_lowercase();
    };
    match exponent.parse::<i32>().expect("an exponent is a number") {
        -4..16 if number.fract() == 0.0 => format!("{number:.1}"),
        -4..16 => number.to_string(),
        exponent => format!("{digits}e{exponent:+03}"),
    }
}

fn write_quoted(out: &mut Text, text: &str) -> Result<()> {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    // Rust leaves the same characters unescaped as Python does, once they follow another.
    let is_printable = |c: char| match c.is_ascii() {
        true => !c.is_control(),
        false => format!("a{c}").escape_debug().count() == 2,
    };
    out.push_char(quote)?;
    for c in text.chars() {
        match c {
            '\n' | '\r' | '\t' | '\\' => c.escape_default().try_for_each(|c| out.push_char(c)),
            _ if c == quote => out.push(&format!("\\{c}")),
            _ if is_printable(c) => out.push_char(c),
            ..='\u{ff}' => out.push(&format!("\\x{:02x}", u32::from(c))),
            '\u{100}'..='\u{ffff}' => out.push(&format!("\\u{:04x}", u32::from(c))),
            _ => out.push(&format!("\\U{:08x}", u32::from(c))),
        }?;
    }
    out.push_char(quote)
}

/// transformers' `tojson`, which is `json.dumps` and not Jinja's filter of that name.
pub(super) fn to_json(budget: &Budget, value: &Value, arguments: &Arguments) -> Result<Value> {
    let [ensure_ascii, indent, separators, sort_keys] =
        arguments.bind(["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = given(indent).map(|indent| indentation(budget, indent)).transpose()?;
    let separators = given(separators).map(|pair| pair.items(budget)).transpose()?;
    let (comma, colon) = match separators.as_deref() {
        None => (if indent.is_some() { "," } else { ", " }, ": "),
        Some([comma, colon]) => (comma.text(budget)?, colon.text(budget)?),
        Some(_) => return Err(invalid("`separators` is not a pair")),
    };
    let style =
        Json { ensure_ascii: flag(ensure_ascii), indent, comma, colon, sort_keys: flag(sort_keys) };
    let mut out = budget.text();
    style.write(&mut out, value, 0)?;
    out.into_value()
}

/// One level of indentation, which is given as text or as a number of spaces.
pub(super) fn indentation(budget: &Budget, width: &Value) -> Result<String> {
    let mut out = budget.text();
    match width.as_str() {
        Some(text) => out.push(text)?,
        None => out.repeat(" ", width.int()?.max(0) as usize)?,
    }
    Ok(out.into_string())
}

struct Json<'a> {
    ensure_ascii: bool,
    indent: Option<String>,
    comma: &'a str,
    colon: &'a str,
    sort_keys: bool,
}

impl Json<'_> {
    fn write(&self, out: &mut Text, value: &Value, level: usize) -> Result<()> {
        match value {
            Value::Text(text) | Value::Markup(text) => self.write_string(out, text),
            Value::Sequence(list) if matches!(list.kind, Kind::List | Kind::Tuple) => self
                .write_all(out, ["[", "]"], &list.items, level, |out, item| {
                    self.write(out, item, level + 1)
                }),
            Value::Dict(dict) => {
                out.budget.spend(size_of_val(&dict.entries[..]))?;
                let mut entries = dict.entries.clone();
                if self.sort_keys {
                    entries = operators::sort(out.budget, entries, false)?;
                }
                self.write_all(out, ["{", "}"], &entries, level, |out, (key, value)| {
                    match key.as_str() {
                        Some(key) => self.write_string(out, key)?,
                        None => self.write_string(out, &json_scalar(key)?)?,
                    }
                    out.push(self.colon)?;
                    self.write(out, value, level + 1)
                })
            }
            _ => out.push(&json_scalar(value)?),
        }
    }

    fn write_all<T>(
        &self,
        out: &mut Text,
        [opening, closing]: [&str; 2],
        items: &[T],
        level: usize,
        write_item: impl Fn(&mut Text, &T) -> Result<()>,
    ) -> Result<()> {
        let start_line = |out: &mut Text, level| match &self.indent {
            Some(indent) if !items.is_empty() => {
                out.push("\n").and_then(|()| out.repeat(indent, level))
            }
            _ => Ok(()),
        };
        out.push(opening)?;
        for (place, item) in items.iter().enumerate() {
            out.push(if place > 0 { self.comma } else { "" })?;
            start_line(out, level + 1)?;
            write_item(out, item)?;
        }
        start_line(out, level)?;
        out.push(closing)
    }

    fn write_string(&self, out: &mut Text, text: &str) -> Result<()> {
        out.push("\"")?;
        for c in text.chars() {
            match c {
                '"' | '\\' | '\n' | '\r' | '\t' => {
                    c.escape_default().try_for_each(|c| out.push_char(c))?
                }
                '\x08' => out.push("\\b")?,
                '\x0c' => out.push("\\f")?,
                _ if c < ' ' || (self.ensure_ascii && c > '~') => {
                    for unit in c.encode_utf16(&mut [0; 2]) {
                        out.push(&format!("\\u{unit:04x}"))?;
                    }
                }
                _ => out.push_char(c)?,
            }
        }
        out.push("\"")
    }
}

fn json_scalar(value: &Value) -> Result<String> {
    match *value {
        Value::None => Ok("null".into()),
        Value::Bool(flag) => Ok(flag.to_string()),
        Value::Int(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(float(number).replace("inf", "Infinity").replace("nan", "NaN")),
        _ => Err(value.is_not("something that JSON can hold")),
    }
}
