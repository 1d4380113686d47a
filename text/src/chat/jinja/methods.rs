//! The global functions, and the methods that the sandbox allows.

use std::collections::HashMap;

use tritpack_ternary::Result;

use super::access::{self, Objects};
use super::budget::Budget;
use super::value::{Arguments, Kind, Value, int_or, required};
use super::{format, invalid, operators, print, strings, unsupported};

pub(super) const FUNCTIONS: [&str; 5] =
    ["dict", "namespace", "raise_exception", "range", "strftime_now"];

/// The longest range that Jinja2's sandbox makes.
const LONGEST_RANGE: usize = 100_000;

/// The method of `receiver` that has this name, if there is one.
pub(super) fn find(receiver: &Value, name: &str) -> Option<&'static str> {
    let methods: &[&'static str] = match receiver {
        Value::Text(_) | Value::Markup(_) => strings::METHODS,
        Value::Dict(_) => &["copy", "get", "items", "keys", "values"],
        Value::Loop(_) => &["changed", "cycle"],
        Value::Function("dict") => &["fromkeys"],
        _ if receiver.as_indexed().is_some() => &["copy", "count", "index"],
        _ => &[],
    };
    methods.iter().copied().find(|method| *method == name)
}

pub(super) fn call(
    objects: &Objects,
    receiver: &Value,
    name: &str,
    arguments: &Arguments,
) -> Result<Value> {
    let budget = objects.budget;
    match (receiver, name) {
        (_, "format") => format::braces(objects, receiver.text(budget)?, arguments),
        (Value::Text(_) | Value::Markup(_), _) => {
            strings::call(budget, receiver.text(budget)?, name, arguments)
        }
        (_, "copy") => Ok(receiver.clone()),
        (Value::Dict(dict), "get") => {
            let [key, default] = arguments.bind(["key", "default"])?;
            Ok(dict.get(budget, required(key)?)?.or(default.cloned()).unwrap_or(Value::None))
        }
        (Value::Dict(dict), "items") => dict.pairs(budget, Kind::View("dict_items")),
        (Value::Dict(dict), "keys") => {
            budget.copies(Kind::View("dict_keys"), dict.entries.iter().map(|(key, _)| key))
        }
        (Value::Dict(dict), "values") => {
            budget.copies(Kind::View("dict_values"), dict.entries.iter().map(|(_, value)| value))
        }
        (Value::Sequence(list), "index") => {
            let [wanted] = arguments.bind(["value"])?;
            let place = operators::position(budget, &list.items, required(wanted)?)?;
            place.map(Value::count).ok_or_else(|| invalid("an item is not in the list"))
        }
        (Value::Sequence(list), "count") => {
            let [wanted] = arguments.bind(["value"])?;
            let matches = |item| operators::equal(budget, item, required(wanted)?).map(i64::from);
            list.items.iter().map(matches).sum::<Result<i64>>().map(Value::Int)
        }
        (Value::Loop(state), "cycle") => {
            let choices = &arguments.positional;
            required(choices.get(state.index % choices.len().max(1))).cloned()
        }
        (_, "fromkeys") => {
            let [keys, value] = arguments.bind(["iterable", "value"])?;
            let keys = required(keys)?.items(budget)?.into_iter();
            budget.dict(keys.map(|key| Ok((key, value.cloned().unwrap_or(Value::None)))))
        }
        _ => Err(unsupported(format!("the method `{name}`"))),
    }
}

pub(super) fn call_function(
    objects: &mut Objects,
    name: &str,
    arguments: &Arguments,
) -> Result<Value> {
    let budget = objects.budget;
    match name {
        "dict" => budget.dict(pairs(budget, arguments)?.into_iter().map(Ok)),
        "namespace" => {
            budget.spend(4 * size_of::<(String, Value)>())?;
            let number = objects.namespaces.len();
            objects.namespaces.push(HashMap::new());
            for (name, value) in pairs(budget, arguments)? {
                objects.set(number, name.text(budget)?, value)?;
            }
            Ok(Value::Namespace(number))
        }
        "range" => {
            let [first, second, step] = arguments.bind(["start", "stop", "step"])?;
            let (start, stop) = match second {
                Some(stop) => (required(first)?.int()?, stop.int()?),
                None => (0, required(first)?.int()?),
            };
            let numbers = access::range(start, stop, int_or(step, 1)?)?.enumerate();
            budget.sequence(
                Kind::Range,
                numbers.map(|(place, number)| match place {
                    ..LONGEST_RANGE => Ok(Value::Int(number)),
                    _ => Err(invalid(format!("a range has more than {LONGEST_RANGE} items"))),
                }),
            )
        }
        "strftime_now" => {
            let [pattern] = arguments.bind(["format"])?;
            let pattern = required(pattern)?.text(budget)?;
            // A directive of five bytes can ask for 255 of padding.
            budget.spend(pattern.len() * 64)?;
            let text = jiff::fmt::strtime::format(pattern, &jiff::Zoned::now());
            budget.string(&text.map_err(|cause| invalid(format!("{:.200}", cause.to_string())))?)
        }
        _ => {
            let [message] = arguments.bind(["message"])?;
            Err(invalid(format!("{:.1000}", print::to_text(budget, required(message)?)?)))
        }
    }
}

/// The entries that Python's `dict` makes of its arguments.
fn pairs(budget: &Budget, arguments: &Arguments) -> Result<Vec<(Value, Value)>> {
    let mut pairs = Vec::new();
    for source in &arguments.positional {
        let source = match source {
            Value::Dict(dict) => dict.pairs(budget, Kind::List)?,
            other => other.clone(),
        };
        for pair in source.items(budget)? {
            let pair: [Value; 2] =
                pair.items(budget)?.try_into().map_err(|_| pair.is_not("a pair"))?;
            pairs.push(pair.into());
        }
    }
    for (name, value) in &arguments.named {
        pairs.push((budget.string(name)?, value.clone()));
    }
    Ok(pairs)
}
