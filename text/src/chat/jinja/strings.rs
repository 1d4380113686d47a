//! The methods of Python's strings. Positions count characters, not bytes.

use tritpack_ternary::Result;

use super::budget::{Budget, Text};
use super::value::{Arguments, Kind, Value, flag, given, int_or, required};
use super::{access, invalid, print, unsupported};

pub(super) const METHODS: &[&str] = &[
    "capitalize",
    "center",
    "count",
    "endswith",
    "find",
    "format",
    "index",
    "isalnum",
    "isalpha",
    "isascii",
    "isdigit",
    "islower",
    "isspace",
    "isupper",
    "join",
    "ljust",
    "lower",
    "lstrip",
    "partition",
    "removeprefix",
    "removesuffix",
    "replace",
    "rfind",
    "rindex",
    "rjust",
    "rpartition",
    "rsplit",
    "rstrip",
    "split",
    "splitlines",
    "startswith",
    "strip",
    "title",
    "upper",
    "zfill",
];

/// Python counts four ASCII separators as white space, which Unicode does not.
pub(super) fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

/// What the method `class`, such as `isdigit`, says of `text`.
pub(super) fn has_class(text: &str, class: &str) -> bool {
    let all = |test: fn(char) -> bool| !text.is_empty() && text.chars().all(test);
    match class {
        "isalnum" => all(char::is_alphanumeric),
        "isalpha" => all(char::is_alphabetic),
        "isdigit" => all(char::is_numeric),
        "isspace" => all(is_space),
        "islower" => text.contains(char::is_lowercase) && !text.contains(char::is_uppercase),
        "isupper" => text.contains(char::is_uppercase) && !text.contains(char::is_lowercase),
        _ => text.is_ascii(),
    }
}

pub(super) fn call(
    budget: &Budget,
    text: &str,
    name: &str,
    arguments: &Arguments,
) -> Result<Value> {
    match name {
        "lower" => budget.string(&text.to_lowercase()),
        "upper" => budget.string(&text.to_uppercase()),
        "capitalize" => capitalize_after(budget, text, |_| false),
        "title" => capitalize_after(budget, text, |c| !c.is_lowercase() && !c.is_uppercase()),
        "strip" | "lstrip" | "rstrip" => {
            let [characters] = arguments.bind(["chars"])?;
            budget.string(strip(budget, text, name, given(characters))?)
        }
        "startswith" | "endswith" | "find" | "rfind" | "index" | "rindex" | "count" => {
            search(budget, text, name, arguments)
        }
        "removeprefix" | "removesuffix" | "partition" | "rpartition" => {
            let [part] = arguments.bind(["part"])?;
            let part = required(part)?.text(budget)?;
            let pieces = match name {
                "removeprefix" => return budget.string(text.strip_prefix(part).unwrap_or(text)),
                "removesuffix" => return budget.string(text.strip_suffix(part).unwrap_or(text)),
                "partition" => text.split_once(part).map_or([text, "", ""], |(a, b)| [a, part, b]),
                _ => text.rsplit_once(part).map_or(["", "", text], |(a, b)| [a, part, b]),
            };
            budget.sequence(Kind::Tuple, pieces.map(|piece| budget.string(piece)))
        }
        "split" | "rsplit" => split(budget, text, name == "rsplit", arguments),
        "splitlines" => {
            let [keep_ends] = arguments.bind(["keepends"])?;
            let lines = lines(text).map(|(line, whole)| if flag(keep_ends) { whole } else { line });
            budget.sequence(Kind::List, lines.map(|line| budget.string(line)))
        }
        "replace" => {
            let [old, new, count] = arguments.bind(["old", "new", "count"])?;
            let old = required(old)?.text(budget)?;
            let new = required(new)?.text(budget)?;
            let pieces = text.splitn(piece_count(count)?, old);
            join(budget, new, pieces.map(|piece| budget.string(piece)))
        }
        "join" => {
            let [items] = arguments.bind(["iterable"])?;
            let items = required(items)?.items(budget)?.into_iter();
            join(budget, text, items.map(|item| item.text(budget).map(|_| item.clone())))
        }
        "center" | "ljust" | "rjust" | "zfill" => pad(budget, text, name, arguments),
        _ if name.starts_with("is") => Ok(Value::Bool(has_class(text, name))),
        _ => Err(unsupported(format!("the method `{name}`"))),
    }
}

/// Upper case at the start and behind each character that `ends_word`, and lower case elsewhere.
pub(super) fn capitalize_after(
    budget: &Budget,
    text: &str,
    ends_word: fn(char) -> bool,
) -> Result<Value> {
    let mut result = String::new();
    let mut starts_word = true;
    for c in text.chars() {
        match starts_word {
            true => result.extend(c.to_uppercase()),
            false => result.extend(c.to_lowercase()),
        }
        starts_word = ends_word(c);
    }
    budget.string(&result)
}

fn strip<'a>(
    budget: &Budget,
    text: &'a str,
    name: &str,
    characters: Option<&Value>,
) -> Result<&'a str> {
    let characters = characters.map(|characters| characters.text(budget)).transpose()?;
    let characters =
        characters.map(|text| std::collections::HashSet::<char>::from_iter(text.chars()));
    let is_stripped = |c: char| characters.as_ref().map_or(is_space(c), |set| set.contains(&c));
    Ok(match name {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    })
}

fn search(budget: &Budget, text: &str, name: &str, arguments: &Arguments) -> Result<Value> {
    let [wanted, start, end] = arguments.bind(["sub", "start", "end"])?;
    let wanted = required(wanted)?;
    let slice = |start: Option<&Value>, end: Option<&Value>| {
        let bounds = [start, end, None].map(|bound| bound.cloned().unwrap_or(Value::None));
        access::slice(budget, &budget.string(text)?, &bounds)
    };
    let part = start.map(|_| slice(start, end)).transpose()?;
    let skipped = given(start).map_or(Ok(0), |_| slice(None, start)?.length(budget))?;
    let text = part.as_ref().and_then(Value::as_str).unwrap_or(text);
    if let "startswith" | "endswith" = name {
        let tuple = wanted.as_indexed().filter(|list| list.kind == Kind::Tuple);
        for choice in tuple.map_or(std::slice::from_ref(wanted), |tuple| &tuple.items) {
            let choice = choice.text(budget)?;
            if if name == "startswith" { text.starts_with(choice) } else { text.ends_with(choice) }
            {
                return Ok(Value::Bool(true));
            }
        }
        return Ok(Value::Bool(false));
    }
    let wanted = wanted.text(budget)?;
    let found = match name {
        "count" => return Ok(Value::count(text.matches(wanted).count())),
        "find" | "index" => text.find(wanted),
        _ => text.rfind(wanted),
    };
    match found {
        Some(byte) => Ok(Value::count(skipped + text[..byte].chars().count())),
        None if name.ends_with("find") => Ok(Value::Int(-1)),
        None => Err(invalid("a substring is not found")),
    }
}

/// How many pieces come of at most so many `cuts`. A negative number stands for any.
fn piece_count(cuts: Option<&Value>) -> Result<usize> {
    Ok(usize::try_from(int_or(cuts, -1)?).map_or(usize::MAX, |cuts| cuts + 1))
}

fn split(budget: &Budget, text: &str, from_right: bool, arguments: &Arguments) -> Result<Value> {
    let [separator, cuts] = arguments.bind(["sep", "maxsplit"])?;
    let count = piece_count(cuts)?;
    let pieces: Box<dyn Iterator<Item = &str>> = match given(separator) {
        Some(separator) => match separator.text(budget)? {
            "" => return Err(invalid("a separator is empty")),
            separator if from_right => Box::new(text.rsplitn(count, separator)),
            separator => Box::new(text.splitn(count, separator)),
        },
        None => Box::new((1..=count).scan(text, |rest, number| {
            let cut = if from_right {
                *rest = rest.trim_end_matches(is_space);
                rest.rsplit_once(is_space).map(|(others, word)| (word, others))
            } else {
                *rest = rest.trim_start_matches(is_space);
                rest.split_once(is_space)
            };
            let (word, others) = cut.filter(|_| number < count).unwrap_or((rest, ""));
            *rest = others;
            (!word.is_empty()).then_some(word)
        })),
    };
    let mut pieces = pieces.map(|piece| budget.string(piece)).collect::<Result<Vec<_>>>()?;
    if from_right {
        pieces.reverse();
    }
    budget.copies(Kind::List, &pieces)
}

/// Each line, without and with its end.
pub(super) fn lines(mut text: &str) -> impl Iterator<Item = (&str, &str)> {
    let is_end =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        let (length, end) = text.match_indices(is_end).next().unwrap_or((text.len(), ""));
        let end_bytes = if text[length..].starts_with("\r\n") { 2 } else { end.len() };
        let (whole, rest) = text.split_at(length + end_bytes);
        text = rest;
        (!whole.is_empty()).then(|| (&whole[..length], whole))
    })
}

pub(super) fn join(
    budget: &Budget,
    separator: &str,
    items: impl Iterator<Item = Result<Value>>,
) -> Result<Value> {
    let mut out = budget.text();
    for (place, item) in items.enumerate() {
        out.push(if place > 0 { separator } else { "" })?;
        print::write(&mut out, &item?)?;
    }
    out.into_value()
}

fn pad(budget: &Budget, text: &str, name: &str, arguments: &Arguments) -> Result<Value> {
    let [width, fill] = arguments.bind(["width", "fillchar"])?;
    let width = int_or(width, 80)?.max(0) as usize;
    let default = if name == "zfill" { "0" } else { " " };
    let fill = fill.map_or(Ok(default), |fill| fill.text(budget))?;
    let padding = width.saturating_sub(text.chars().count());
    let before = match name {
        "ljust" => 0,
        // An odd space goes to the left only if the width is odd.
        "center" => padding / 2 + (padding & width & 1),
        _ => padding,
    };
    let sign = usize::from(name == "zfill" && text.starts_with(['-', '+']));
    let mut out = budget.text();
    out.push(&text[..sign])?;
    out.repeat(fill, before)?;
    out.push(&text[sign..])?;
    out.repeat(fill, padding - before)?;
    out.into_value()
}

/// Writes a value for HTML, unless it is marked safe.
pub(super) fn escape_html(out: &mut Text, value: &Value) -> Result<()> {
    if let Value::Markup(text) = value {
        return out.push(text);
    }
    print::to_text(out.budget, value)?.chars().try_for_each(|c| match c {
        '&' => out.push("&amp;"),
        '<' => out.push("&lt;"),
        '>' => out.push("&gt;"),
        '"' => out.push("&#34;"),
        '\'' => out.push("&#39;"),
        _ => out.push_char(c),
    })
}
