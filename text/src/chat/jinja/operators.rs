//! Python's arithmetic and comparisons, and Jinja's `~`.

use std::cmp::Ordering;

use tritpack_ternary::{Error, Result};

use super::budget::{Budget, ITEM_BYTES};
use super::value::{Kind, Sequence, Value};
use super::{format, invalid, print, strings, unsupported};

fn mismatch(operator: &str, left: &Value, right: &Value) -> Error {
    if let Some(value) = [left, right].iter().find(|value| matches!(value, Value::Undefined(_))) {
        return value.is_not("defined");
    }
    let types = format!("{} and {}", left.type_name(), right.type_name());
    invalid(format!("`{operator}` does not apply to {types}"))
}

fn as_list_or_tuple(value: &Value) -> Option<&Sequence> {
    value.as_indexed().filter(|sequence| sequence.kind != Kind::Range)
}

pub(super) fn apply(budget: &Budget, operator: &str, left: &Value, right: &Value) -> Result<Value> {
    let mut out = budget.text();
    match (operator, left, right) {
        ("~", ..) | ("+", Value::Text(_), Value::Text(_)) => {
            print::write(&mut out, left)?;
            print::write(&mut out, right)?;
            out.into_value()
        }
        ("+", ..) if left.as_str().is_some() && right.as_str().is_some() => {
            strings::escape_html(&mut out, left)?;
            strings::escape_html(&mut out, right)?;
            Ok(Value::Markup(out.into_string().into()))
        }
        ("+", ..) => match (as_list_or_tuple(left), as_list_or_tuple(right)) {
            (Some(a), Some(b)) if a.kind == b.kind => {
                budget.copies(a.kind, a.items.iter().chain(&b.items))
            }
            _ => arithmetic(operator, left, right),
        },
        ("*", Value::Int(_) | Value::Bool(_), _) if right.as_float().is_none() => {
            apply(budget, operator, right, left)
        }
        ("*", Value::Text(text) | Value::Markup(text), _) => {
            out.repeat(text, right.int()?.max(0) as usize)?;
            out.into_value()
        }
        ("*", Value::Sequence(list), _) if as_list_or_tuple(left).is_some() => {
            let count = list.items.len().saturating_mul(right.int()?.max(0) as usize);
            budget.copies(list.kind, list.items.iter().cycle().take(count))
        }
        ("%", Value::Text(_), _) => format::percent(budget, left.text(budget)?, right),
        _ => arithmetic(operator, left, right),
    }
}

/// An operator on two numbers.
pub(super) fn arithmetic(operator: &str, left: &Value, right: &Value) -> Result<Value> {
    let numbers = left.as_float().zip(right.as_float());
    let (x, y) = numbers.ok_or_else(|| mismatch(operator, left, right))?;
    if y == 0.0 && matches!(operator, "/" | "//" | "%") {
        return Err(invalid("it divides by zero"));
    }
    let gives_float = operator == "/" || (operator == "**" && y < 0.0);
    if let Some((a, b)) = left.as_int().zip(right.as_int()).filter(|_| !gives_float) {
        // Python rounds a quotient down, so that a remainder has the sign of the divisor.
        let rounds_down = a.checked_rem(b).is_some_and(|rest| rest != 0 && (rest < 0) != (b < 0));
        let result = match operator {
            "+" => a.checked_add(b),
            "-" => a.checked_sub(b),
            "*" => a.checked_mul(b),
            "//" => a.checked_div(b).map(|quotient| quotient - i64::from(rounds_down)),
            "%" => a.checked_rem(b).map(|rest| if rounds_down { rest + b } else { rest }),
            _ => u32::try_from(b).ok().and_then(|power| a.checked_pow(power)),
        };
        return result.map(Value::Int).ok_or_else(|| unsupported("an integer of over 64 bits"));
    }
    let rest = if x % y != 0.0 && (x < 0.0) != (y < 0.0) { x % y + y } else { (x % y).copysign(y) };
    Ok(Value::Float(match operator {
        "+" => x + y,
        "-" => x - y,
        "*" => x * y,
        "/" => x / y,
        "//" => ((x - rest) / y).round(),
        "%" => rest,
        _ => x.powf(y),
    }))
}

pub(super) fn compare(
    budget: &Budget,
    operator: &str,
    left: &Value,
    right: &Value,
) -> Result<bool> {
    let is_ordered =
        |wanted: fn(Ordering) -> bool| Ok(order(budget, left, right)?.is_some_and(wanted));
    match operator {
        "==" => equal(budget, left, right),
        "!=" => Ok(!equal(budget, left, right)?),
        "in" => contains(budget, right, left),
        "not in" => Ok(!contains(budget, right, left)?),
        "<" => is_ordered(Ordering::is_lt),
        "<=" => is_ordered(Ordering::is_le),
        ">" => is_ordered(Ordering::is_gt),
        _ => is_ordered(Ordering::is_ge),
    }
}

pub(super) fn equal(budget: &Budget, left: &Value, right: &Value) -> Result<bool> {
    budget.spend(size_of::<usize>())?;
    match (left, right) {
        (Value::Undefined(_), Value::Undefined(_)) | (Value::None, Value::None) => Ok(true),
        (Value::Namespace(a), Value::Namespace(b)) | (Value::Macro(a), Value::Macro(b)) => {
            Ok(a == b)
        }
        (Value::Sequence(a), Value::Sequence(b)) => Ok(a.kind == b.kind
            && a.items.len() == b.items.len()
            && first_difference(budget, a, b)?.is_none()),
        (Value::Dict(a), Value::Dict(b)) if a.entries.len() == b.entries.len() => {
            for (key, value) in &a.entries {
                match b.get(budget, key)? {
                    Some(other) if equal(budget, value, &other)? => {}
                    _ => return Ok(false),
                }
            }
            Ok(true)
        }
        (Value::Int(a), Value::Int(b)) => Ok(a == b),
        _ => match (left.as_str(), right.as_str()) {
            (Some(a), Some(b)) => Ok(a.len() == b.len() && left.text(budget)? == b),
            _ => Ok(left.as_float().is_some_and(|a| Some(a) == right.as_float())),
        },
    }
}

fn first_difference(budget: &Budget, a: &Sequence, b: &Sequence) -> Result<Option<usize>> {
    for (place, (a, b)) in a.items.iter().zip(&b.items).enumerate() {
        if !equal(budget, a, b)? {
            return Ok(Some(place));
        }
    }
    Ok(None)
}

/// A NaN has no order.
pub(super) fn order(budget: &Budget, left: &Value, right: &Value) -> Result<Option<Ordering>> {
    budget.spend(ITEM_BYTES)?;
    if let (Some(a), Some(b)) = (left.as_int(), right.as_int()) {
        Ok(Some(a.cmp(&b)))
    } else if let (Some(a), Some(b)) = (left.as_float(), right.as_float()) {
        Ok(a.partial_cmp(&b))
    } else if let (Some(_), Some(b)) = (left.as_str(), right.as_str()) {
        Ok(Some(left.text(budget)?.cmp(b)))
    } else if let (Some(a), Some(b)) = (as_list_or_tuple(left), as_list_or_tuple(right))
        && a.kind == b.kind
    {
        match first_difference(budget, a, b)? {
            Some(place) => order(budget, &a.items[place], &b.items[place]),
            None => Ok(Some(a.items.len().cmp(&b.items.len()))),
        }
    } else {
        Err(mismatch("<", left, right))
    }
}

fn contains(budget: &Budget, container: &Value, wanted: &Value) -> Result<bool> {
    if container.as_str().is_some() {
        return Ok(container.text(budget)?.contains(wanted.text(budget)?));
    }
    Ok(position(budget, &container.items(budget)?, wanted)?.is_some())
}

pub(super) fn position(budget: &Budget, items: &[Value], wanted: &Value) -> Result<Option<usize>> {
    for (place, item) in items.iter().enumerate() {
        if equal(budget, item, wanted)? {
            return Ok(Some(place));
        }
    }
    Ok(None)
}

/// Orders pairs by their first halves. Equal ones keep their order, as in Python.
pub(super) fn sort<T>(
    budget: &Budget,
    mut pairs: Vec<(Value, T)>,
    descending: bool,
) -> Result<Vec<(Value, T)>> {
    // A merge sort of our own, because a comparison may fail and may not be a total order.
    if pairs.len() < 2 {
        return Ok(pairs);
    }
    let mut second =
        sort(budget, pairs.split_off(pairs.len() / 2), descending)?.into_iter().peekable();
    let earlier = Some(if descending { Ordering::Greater } else { Ordering::Less });
    let mut sorted = Vec::new();
    for pair in sort(budget, pairs, descending)? {
        while let Some((key, _)) = second.peek()
            && order(budget, key, &pair.0)? == earlier
        {
            sorted.extend(second.next());
        }
        sorted.push(pair);
    }
    sorted.extend(second);
    Ok(sorted)
}
