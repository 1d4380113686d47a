//! Python's two ways to fill a pattern: `%` and `str.format`.

use tritpack_ternary::Result;

use super::access::Objects;
use super::budget::{Budget, Text};
use super::value::{Arguments, Kind, Value, required};
use super::{invalid, print, unsupported};

/// How one value is written.
struct Field {
    fill: char,
    /// `<`, `>`, `^`, or `=` for padding behind the sign. The default depends on the value.
    align: Option<char>,
    has_plus: bool,
    width: usize,
    precision: Option<usize>,
    kind: char,
}

impl Field {
    /// Reads the part that both notations share, such as `+08.3`, and gives what follows it.
    fn parse(spec: &str) -> Result<(Self, &str)> {
        fn number(text: &str) -> Result<(usize, &str)> {
            let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
            let digits = &text[..text.len() - rest.len()];
            let number = if digits.is_empty() { Ok(0) } else { digits.parse() };
            Ok((number.map_err(|_| invalid("a width in a format is too large"))?, rest))
        }
        let has_plus = spec.starts_with('+');
        let spec = &spec[usize::from(has_plus)..];
        let (fill, align) = if spec.starts_with('0') { ('0', Some('=')) } else { (' ', None) };
        let (width, rest) = number(spec)?;
        let (precision, rest) = match rest.strip_prefix('.').map(number).transpose()? {
            Some((precision, rest)) => (Some(precision), rest),
            None => (None, rest),
        };
        Ok((Self { fill, align, has_plus, width, precision, kind: 's' }, rest))
    }

    fn write(&self, out: &mut Text, value: &Value) -> Result<()> {
        let signed = |is_negative: bool, digits: String| match (is_negative, self.has_plus) {
            (true, _) => format!("-{digits}"),
            (false, true) => format!("+{digits}"),
            (false, false) => digits,
        };
        let whole = || value.as_int().map_or_else(|| value.float().map(|x| x as i64), Ok);
        let text = match self.kind {
            's' | 'r' => {
                let mut text = out.budget.text();
                let write = if self.kind == 's' { print::write } else { print::write_repr };
                write(&mut text, value)?;
                text.into_string().chars().take(self.precision.unwrap_or(usize::MAX)).collect()
            }
            'd' | 'i' => signed(whole()? < 0, whole()?.unsigned_abs().to_string()),
            'x' => signed(whole()? < 0, format!("{:x}", whole()?.unsigned_abs())),
            'X' => signed(whole()? < 0, format!("{:X}", whole()?.unsigned_abs())),
            'f' => {
                let number = value.float()?;
                let precision = u8::try_from(self.precision.unwrap_or(6));
                let precision =
                    usize::from(precision.map_err(|_| unsupported("such a precision"))?);
                let digits = format!("{:.precision$}", number.abs()).to_lowercase();
                signed(number.is_sign_negative(), digits)
            }
            other => return Err(unsupported(format!("the format {other:?}"))),
        };
        let padding = self.width.saturating_sub(text.chars().count());
        let default = if value.as_float().is_some() { '>' } else { '<' };
        let (sign, before) = match self.align.unwrap_or(default) {
            '<' => (0, 0),
            '^' => (0, padding / 2),
            '=' => (usize::from(text.starts_with(['-', '+'])), padding),
            _ => (0, padding),
        };
        let fill = self.fill.to_string();
        out.push(&text[..sign])?;
        out.repeat(&fill, before)?;
        out.push(&text[sign..])?;
        out.repeat(&fill, padding - before)
    }
}

/// `pattern % values`.
pub(super) fn percent(budget: &Budget, pattern: &str, values: &Value) -> Result<Value> {
    let mut unused = match values.as_indexed() {
        Some(tuple) if tuple.kind == Kind::Tuple => tuple.items.iter(),
        _ => std::slice::from_ref(values).iter(),
    };
    let mut out = budget.text();
    let mut rest = pattern;
    while let Some((text, spec)) = rest.split_once('%') {
        out.push(text)?;
        if let Some(after) = spec.strip_prefix('%') {
            out.push("%")?;
            rest = after;
            continue;
        }
        let (value, spec) = match (spec.strip_prefix('(').and_then(|s| s.split_once(')')), values) {
            (Some((key, spec)), Value::Dict(dict)) => {
                (dict.get(budget, &budget.string(key)?)?, spec)
            }
            _ => (unused.next().cloned(), spec),
        };
        let (mut field, after) = Field::parse(spec.trim_start_matches('-'))?;
        field.kind = after.chars().next().ok_or_else(|| invalid("a format is incomplete"))?;
        field.align = if spec.starts_with('-') { Some('<') } else { field.align.or(Some('>')) };
        field.write(&mut out, required(value.as_ref())?)?;
        rest = &after[field.kind.len_utf8()..];
    }
    if unused.next().is_some() && !matches!(values, Value::Dict(_)) {
        return Err(invalid("a format has more values than places"));
    }
    out.push(rest)?;
    out.into_value()
}

/// `pattern.format(...)`.
pub(super) fn braces(objects: &Objects, pattern: &str, arguments: &Arguments) -> Result<Value> {
    let budget = objects.budget;
    let mut unused = arguments.positional.iter();
    let mut out = budget.text();
    let mut rest = pattern;
    while let Some(start) = rest.find(['{', '}']) {
        out.push(&rest[..start])?;
        rest = &rest[start..];
        if rest.starts_with("{{") || rest.starts_with("}}") {
            out.push(&rest[..1])?;
            rest = &rest[2..];
            continue;
        }
        let place = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (inside, after) = place.ok_or_else(|| invalid("a format has a single brace"))?;
        let (name, spec) = inside.split_once(':').unwrap_or((inside, ""));
        let (name, conversion) = name.split_once('!').unwrap_or((name, "s"));
        let (name, path) = name.split_once('.').unwrap_or((name, ""));
        budget.spend(size_of_val(&arguments.named[..]))?;
        let value = match name.parse::<usize>() {
            Ok(index) => arguments.positional.get(index),
            Err(_) if name.is_empty() => unused.next(),
            Err(_) => arguments.named(name),
        };
        let path = (!path.is_empty()).then(|| budget.string(path)).transpose()?;
        let value = objects.follow(required(value)?, path.as_ref())?;
        brace_field(spec, conversion, &value)?.write(&mut out, &value)?;
        rest = after;
    }
    out.push(rest)?;
    out.into_value()
}

fn brace_field(spec: &str, conversion: &str, value: &Value) -> Result<Field> {
    let aligned = spec.char_indices().take(2).filter(|(_, c)| "<>^=".contains(*c)).last();
    let (mut field, kind) = Field::parse(aligned.map_or(spec, |(place, _)| &spec[place + 1..]))?;
    if let Some((place, align)) = aligned {
        field.align = Some(align);
        field.fill = spec[..place].chars().next().unwrap_or(field.fill);
    }
    field.kind = match (kind, conversion, value) {
        ("", "s", Value::Int(_)) => 'd',
        ("", "s", Value::Float(_)) if field.precision.is_some() || field.has_plus => 'g',
        ("" | "s", "s", _) => 's',
        ("" | "s", "r", _) => 'r',
        _ => kind.parse().map_err(|_| unsupported(format!("the format `{spec:.100}`")))?,
    };
    Ok(field)
}
