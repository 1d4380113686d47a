//! Jinja's filters, as in `x | trim`.

use tritpack_ternary::Result;

use super::access::{self, Objects};
use super::budget::Budget;
use super::value::{Arguments, Kind, Value, flag, given, int_or, required};
use super::{format, invalid, operators, predicates, print, strings, unsupported};

pub(super) fn apply(
    objects: &Objects,
    name: &str,
    value: &Value,
    arguments: &Arguments,
) -> Result<Value> {
    let budget = objects.budget;
    let _level = budget.descend()?;
    budget.step()?;
    match name {
        "default" | "d" => {
            let [default, if_false] = arguments.bind(["default_value", "boolean"])?;
            if matches!(value, Value::Undefined(_)) || (flag(if_false) && !value.is_true()) {
                return default.cloned().map_or_else(|| budget.string(""), Ok);
            }
            Ok(value.clone())
        }
        "length" | "count" => value.length(budget).map(Value::count),
        "tojson" => print::to_json(budget, value, arguments),
        "attr" => {
            let [name] = arguments.bind(["name"])?;
            let name = required(name)?.text(budget)?;
            Ok(objects.own_attribute(value, name)?.unwrap_or_else(|| Value::undefined(name)))
        }
        "items" => match value {
            Value::Dict(dict) => dict.pairs(budget, Kind::Generator),
            Value::Undefined(_) => budget.copies(Kind::Generator, []),
            _ => Err(value.is_not("a mapping")),
        },
        "abs" | "int" | "float" | "round" => on_number(budget, name, value, arguments),
        "map" | "select" | "reject" | "selectattr" | "rejectattr" => {
            // These alone take anything false, such as `none`, for an empty list.
            let items = if value.is_true() { value.items(budget)? } else { Vec::new() };
            let results = items.iter().map(|item| match name {
                "map" => map(objects, item, arguments).map(Some),
                _ => Ok(is_selected(objects, name, item, arguments)?.then(|| item.clone())),
            });
            budget.sequence(Kind::Generator, results.filter_map(Result::transpose))
        }
        "sort" | "dictsort" | "unique" | "min" | "max" => by_key(objects, name, value, arguments),
        "list" | "first" | "last" | "reverse" | "join" | "sum" | "batch" => {
            on_items(objects, name, value, arguments)
        }
        _ => on_text(budget, name, value, arguments),
    }
}

fn on_text(budget: &Budget, name: &str, value: &Value, arguments: &Arguments) -> Result<Value> {
    let text = print::to_text(budget, value)?;
    match name {
        "string" if value.as_str().is_some() => Ok(value.clone()),
        "string" => Ok(Value::Text(text)),
        "safe" => Ok(Value::Markup(text)),
        "escape" | "e" => {
            let mut out = budget.text();
            strings::escape_html(&mut out, value)?;
            Ok(Value::Markup(out.into_string().into()))
        }
        "lower" | "upper" | "capitalize" | "center" => {
            strings::call(budget, &text, name, arguments)
        }
        "trim" => strings::call(budget, &text, "strip", arguments),
        "title" => strings::capitalize_after(budget, &text, |c| {
            strings::is_space(c) || "-({[<".contains(c)
        }),
        "replace" => {
            let [old, new, count] = arguments.bind(["old", "new", "count"])?;
            let as_text = |argument| print::to_text(budget, required(argument)?).map(Value::Text);
            let positional = vec![as_text(old)?, as_text(new)?, Value::Int(int_or(count, -1)?)];
            strings::call(budget, &text, name, &Arguments { positional, named: Vec::new() })
        }
        "format" if arguments.named.is_empty() => {
            format::percent(budget, &text, &budget.copies(Kind::Tuple, &arguments.positional)?)
        }
        "format" => {
            let pairs = arguments
                .named
                .iter()
                .map(|(name, value)| Ok((budget.string(name)?, value.clone())));
            format::percent(budget, &text, &budget.dict(pairs)?)
        }
        "wordcount" => {
            let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
            Ok(Value::count(words.filter(|word| !word.is_empty()).count()))
        }
        "indent" => indent(budget, value.text(budget)?, arguments),
        "truncate" => truncate(budget, &text, arguments),
        _ => Err(unsupported(format!("the filter `{name:.100}`"))),
    }
}

fn indent(budget: &Budget, text: &str, arguments: &Arguments) -> Result<Value> {
    let [width, first, blank] = arguments.bind(["width", "first", "blank"])?;
    let indentation = print::indentation(budget, width.unwrap_or(&Value::Int(4)))?;
    let mut out = budget.text();
    for (place, (line, _)) in strings::lines(&format!("{text}\n")).enumerate() {
        let is_indented = if place == 0 { flag(first) } else { flag(blank) || !line.is_empty() };
        out.push(if place > 0 { "\n" } else { "" })?;
        out.push(if is_indented { &indentation } else { "" })?;
        out.push(line)?;
    }
    out.into_value()
}

fn truncate(budget: &Budget, text: &str, arguments: &Arguments) -> Result<Value> {
    let [length, cuts_words, end, leeway] =
        arguments.bind(["length", "killwords", "end", "leeway"])?;
    let length = int_or(length, 255)?;
    let end = end.map_or(Ok("..."), |end| end.text(budget))?;
    let room = usize::try_from(length.saturating_sub(end.chars().count() as i64));
    let room = room.map_err(|_| invalid("`truncate` has no room for its ending"))?;
    if text.chars().count() as i64 <= length.saturating_add(int_or(leeway, 5)?) {
        return budget.string(text);
    }
    let kept: String = text.chars().take(room).collect();
    let whole_words = kept.rsplit_once(' ').filter(|_| !flag(cuts_words));
    budget.string(&[whole_words.map_or(&*kept, |(words, _)| words), end].concat())
}

fn on_number(budget: &Budget, name: &str, value: &Value, arguments: &Arguments) -> Result<Value> {
    let digits = value.as_str().map(|_| value.text(budget)).transpose()?;
    let digits = digits.map(|text| text.trim_matches(strings::is_space).replace('_', ""));
    let number = value.as_float().or_else(|| digits.as_ref()?.parse().ok());
    match name {
        _ if matches!(value, Value::Undefined(_)) => Err(value.is_not("defined")),
        "abs" => {
            let sign = if value.float()?.is_sign_negative() { -1 } else { 1 };
            operators::arithmetic("*", &Value::Int(sign), value)
        }
        "float" => {
            let [default] = arguments.bind(["default"])?;
            Ok(number.map(Value::Float).or(default.cloned()).unwrap_or(Value::Float(0.0)))
        }
        "int" => {
            let [default, base] = arguments.bind(["default", "base"])?;
            let base = int_or(base, 10)?.clamp(2, 36) as u32;
            let exact = value.as_int().or_else(|| i64::from_str_radix(digits.as_ref()?, base).ok());
            match (exact, number.filter(|number| number.is_finite())) {
                (Some(exact), _) => Ok(Value::Int(exact)),
                (None, Some(number)) if number.abs() < i64::MAX as f64 => {
                    Ok(Value::Int(number as i64))
                }
                (None, Some(_)) => Err(unsupported("an integer of over 64 bits")),
                (None, None) => Ok(default.cloned().unwrap_or(Value::Int(0))),
            }
        }
        _ => {
            let [precision, method] = arguments.bind(["precision", "method"])?;
            let precision =
                u8::try_from(int_or(precision, 0)?).map_err(|_| unsupported("such a precision"))?;
            let number = value.float()?;
            let scale = 10_f64.powi(precision.into());
            match method.map_or(Ok("common"), |method| method.text(budget))? {
                "common" if value.as_int().is_some() => value.int().map(Value::Int),
                // Both languages round the exact binary value, with ties to even.
                "common" => {
                    let rounded = format!("{number:.*}", precision.into());
                    Ok(Value::Float(rounded.parse().expect("a printed float reads back")))
                }
                "ceil" => Ok(Value::Float((number * scale).ceil() / scale)),
                "floor" => Ok(Value::Float((number * scale).floor() / scale)),
                _ => Err(invalid("`round` takes common, ceil or floor")),
            }
        }
    }
}

fn on_items(objects: &Objects, name: &str, value: &Value, arguments: &Arguments) -> Result<Value> {
    let budget = objects.budget;
    match (name, value) {
        ("first", Value::Sequence(list)) => {
            let first = list.items.get(list.taken.get()).cloned();
            if list.kind == Kind::Generator && first.is_some() {
                list.taken.update(|taken| taken + 1);
            }
            return Ok(first.unwrap_or_else(|| Value::undefined("the first item")));
        }
        ("last", Value::Sequence(list)) if list.kind == Kind::Generator => {
            return Err(value.is_not("reversible"));
        }
        ("reverse", Value::Text(_)) => {
            return access::slice(budget, value, &[Value::None, Value::None, Value::Int(-1)]);
        }
        _ => {}
    }
    let items = value.items(budget)?;
    match name {
        "list" => budget.copies(Kind::List, &items),
        "first" => Ok(items.first().cloned().unwrap_or_else(|| Value::undefined("the first item"))),
        "last" => Ok(items.last().cloned().unwrap_or_else(|| Value::undefined("the last item"))),
        "reverse" => {
            // Python can read a generator backwards only by making a list of it.
            let is_generator =
                matches!(value, Value::Sequence(list) if list.kind == Kind::Generator);
            budget
                .copies(if is_generator { Kind::List } else { Kind::Generator }, items.iter().rev())
        }
        "join" => {
            let [separator, path] = arguments.bind(["d", "attribute"])?;
            let separator = separator.map_or(Ok("".into()), |text| print::to_text(budget, text))?;
            strings::join(budget, &separator, items.iter().map(|item| objects.follow(item, path)))
        }
        "sum" => {
            let [path, start] = arguments.bind(["attribute", "start"])?;
            items.iter().try_fold(start.cloned().unwrap_or(Value::Int(0)), |sum, item| {
                operators::apply(budget, "+", &sum, &objects.follow(item, path)?)
            })
        }
        _ => {
            let [size, filler] = arguments.bind(["linecount", "fill_with"])?;
            let size = required(size)?.int()?.max(1) as usize;
            let batches = items.chunks(size).map(|batch| {
                budget.copies(
                    Kind::List,
                    batch.iter().chain(given(filler).into_iter().cycle()).take(size),
                )
            });
            budget.sequence(Kind::Generator, batches)
        }
    }
}

/// The filters that compare items, by default without regard to case.
fn by_key(objects: &Objects, name: &str, value: &Value, arguments: &Arguments) -> Result<Value> {
    let budget = objects.budget;
    let mut items = value.clone();
    let (path, minds_case, descending) = match name {
        "sort" => {
            let [reverse, minds_case, path] =
                arguments.bind(["reverse", "case_sensitive", "attribute"])?;
            (path.cloned(), minds_case, flag(reverse))
        }
        "dictsort" => {
            let [minds_case, by, reverse] = arguments.bind(["case_sensitive", "by", "reverse"])?;
            let Value::Dict(dict) = value else { return Err(value.is_not("a mapping")) };
            items = dict.pairs(budget, Kind::List)?;
            let is_by_value = by.and_then(Value::as_str) == Some("value");
            (Some(Value::Int(is_by_value.into())), minds_case, flag(reverse))
        }
        _ => {
            let [minds_case, path] = arguments.bind(["case_sensitive", "attribute"])?;
            (path.cloned(), minds_case, name == "max")
        }
    };
    let keyed = items.items(budget)?.into_iter().map(|item| {
        let key = objects.follow(&item, path.as_ref())?;
        if key.as_str().is_some() && !flag(minds_case) {
            return Ok((budget.string(&key.text(budget)?.to_lowercase())?, item));
        }
        Ok((key, item))
    });
    let keyed = keyed.collect::<Result<Vec<_>>>()?;
    if name == "unique" {
        let mut seen = Vec::new();
        let mut unique = Vec::new();
        for (key, item) in keyed {
            if operators::position(budget, &seen, &key)?.is_none() {
                seen.push(key);
                unique.push(item);
            }
        }
        return budget.copies(Kind::Generator, &unique);
    }
    let mut sorted = operators::sort(budget, keyed, descending)?.into_iter().map(|(_, item)| item);
    match name {
        "min" | "max" => Ok(sorted.next().unwrap_or_else(|| Value::undefined(name))),
        _ => budget.sequence(Kind::List, sorted.map(Ok)),
    }
}

fn map(objects: &Objects, item: &Value, arguments: &Arguments) -> Result<Value> {
    let budget = objects.budget;
    budget.spend(size_of_val(&arguments.positional[..]) + size_of_val(&arguments.named[..]))?;
    let Some((filter, rest)) = arguments.positional.split_first() else {
        let [path, default] = arguments.bind(["attribute", "default"])?;
        return match (objects.follow(item, Some(required(path)?))?, given(default)) {
            (Value::Undefined(_), Some(default)) => Ok(default.clone()),
            (found, _) => Ok(found),
        };
    };
    let rest = Arguments { positional: rest.to_vec(), named: arguments.named.clone() };
    apply(objects, filter.text(budget)?, item, &rest)
}

fn is_selected(objects: &Objects, name: &str, item: &Value, arguments: &Arguments) -> Result<bool> {
    let budget = objects.budget;
    let mut arguments = &arguments.positional[..];
    let path = name.ends_with("attr").then(|| required(arguments.split_off_first())).transpose()?;
    let subject = objects.follow(item, path)?;
    let holds = match arguments.split_first() {
        Some((test, rest)) => predicates::test(budget, test.text(budget)?, &subject, rest)?,
        None => subject.is_true(),
    };
    Ok(holds == name.starts_with("select"))
}
