//! Jinja's tests, as in `x is defined`.

use tritpack_ternary::Result;

use super::budget::Budget;
use super::operators::{arithmetic, compare, equal};
use super::value::{Kind, Value, required};
use super::{print, strings, unsupported};

pub(super) fn test(
    budget: &Budget,
    name: &str,
    value: &Value,
    arguments: &[Value],
) -> Result<bool> {
    let other = || required(arguments.first());
    let compared = |operator| compare(budget, operator, value, other()?);
    let leaves =
        |divisor: &Value, rest| equal(budget, &arithmetic("%", value, divisor)?, &Value::Int(rest));
    let is_undefined = matches!(value, Value::Undefined(_));
    // Jinja's undefined value is empty and can be called, so it passes for much.
    let is_container = is_undefined || value.as_str().is_some() || matches!(value, Value::Dict(_));
    Ok(match name {
        "defined" => !is_undefined,
        "undefined" => is_undefined,
        "none" => matches!(value, Value::None),
        "boolean" => matches!(value, Value::Bool(_)),
        "true" => matches!(value, Value::Bool(true)),
        "false" => matches!(value, Value::Bool(false)),
        "integer" => matches!(value, Value::Int(_)),
        "float" => matches!(value, Value::Float(_)),
        "number" => value.as_float().is_some(),
        "string" => value.as_str().is_some(),
        "escaped" => matches!(value, Value::Markup(_)),
        "mapping" => matches!(value, Value::Dict(_)),
        "sequence" => is_container || value.as_indexed().is_some(),
        "iterable" => is_container || matches!(value, Value::Sequence(_) | Value::Loop(_)),
        "callable" => {
            is_undefined
                || matches!(
                    value,
                    Value::Macro(_) | Value::Function(_) | Value::Method(..) | Value::Loop(_)
                )
        }
        "lower" => strings::has_class(&print::to_text(budget, value)?, "islower"),
        "upper" => strings::has_class(&print::to_text(budget, value)?, "isupper"),
        "even" => leaves(&Value::Int(2), 0)?,
        "odd" => leaves(&Value::Int(2), 1)?,
        "divisibleby" => leaves(other()?, 0)?,
        "sameas" => match (value, other()?) {
            (Value::Sequence(a), Value::Sequence(b)) if a.kind != Kind::Tuple => {
                std::rc::Rc::ptr_eq(a, b)
            }
            (Value::Dict(a), Value::Dict(b)) => std::rc::Rc::ptr_eq(a, b),
            (a, b) => !is_undefined && a.type_name() == b.type_name() && equal(budget, a, b)?,
        },
        "==" | "eq" | "equalto" => compared("==")?,
        "!=" | "ne" => compared("!=")?,
        "<" | "lt" | "lessthan" => compared("<")?,
        "<=" | "le" => compared("<=")?,
        ">" | "gt" | "greaterthan" => compared(">")?,
        ">=" | "ge" => compared(">=")?,
        "in" => compared("in")?,
        _ => return Err(unsupported(format!("the test `{name:.100}`"))),
    })
}
