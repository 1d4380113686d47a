//! Python's values, as far as a template can come by them.

use std::cell::Cell;
use std::rc::Rc;

use tritpack_ternary::{Error, Result};

use super::budget::{Budget, ITEM_BYTES};
use super::invalid;
use super::operators::equal;

/// Only namespaces change, and they are held by number, so no value can contain itself.
#[derive(Clone)]
pub(super) enum Value {
    /// What a missing variable, attribute or item gives. It has the name that was looked for.
    Undefined(Rc<str>),
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Rc<str>),
    /// Text that is marked safe. Python escapes any plain text that is added to it.
    Markup(Rc<str>),
    Sequence(Rc<Sequence>),
    Dict(Rc<Dict>),
    Namespace(usize),
    Macro(usize),
    Function(&'static str),
    Method(Rc<Value>, &'static str),
    Loop(Rc<Loop>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    List,
    Tuple,
    Range,
    /// What a dictionary's `keys`, `values` and `items` give, by the name of its type.
    View(&'static str),
    /// What `map` and `select` give. It is always true, has no length and is read only once.
    Generator,
}

pub(super) struct Sequence {
    pub kind: Kind,
    pub items: Vec<Value>,
    pub depth: u64,
    /// How many items of a generator have been read.
    pub taken: Cell<usize>,
}

pub(super) struct Dict {
    pub entries: Vec<(Value, Value)>,
    pub depth: u64,
}

/// The variable `loop`.
pub(super) struct Loop {
    pub over: Rc<Sequence>,
    pub index: usize,
    /// How many times a recursive loop has called itself.
    pub level: usize,
    /// The number by which a recursive loop calls itself.
    pub recursion: Option<usize>,
}

impl Dict {
    pub(super) fn get(&self, budget: &Budget, key: &Value) -> Result<Option<Value>> {
        for (candidate, value) in &self.entries {
            if equal(budget, candidate, key)? {
                return Ok(Some(value.clone()));
            }
        }
        Ok(None)
    }

    pub(super) fn pairs(&self, budget: &Budget, kind: Kind) -> Result<Value> {
        let pairs =
            self.entries.iter().map(|(key, value)| budget.copies(Kind::Tuple, [key, value]));
        budget.sequence(kind, pairs)
    }
}

impl Value {
    pub(super) fn undefined(name: &str) -> Self {
        Self::Undefined(name[..name.floor_char_boundary(ITEM_BYTES)].into())
    }

    pub(super) fn count(count: usize) -> Self {
        Self::Int(count as i64)
    }

    /// How many levels of recursion it takes to print, compare or drop the value.
    pub(super) fn depth(&self) -> u64 {
        match self {
            Self::Sequence(sequence) => sequence.depth,
            Self::Dict(dict) => dict.depth,
            Self::Method(receiver, _) => 1 + receiver.depth(),
            Self::Loop(state) => 1 + state.over.depth,
            _ => 0,
        }
    }

    pub(super) fn is_true(&self) -> bool {
        match self {
            Self::Undefined(_) | Self::None => false,
            Self::Bool(flag) => *flag,
            Self::Int(number) => *number != 0,
            Self::Float(number) => *number != 0.0,
            Self::Text(text) | Self::Markup(text) => !text.is_empty(),
            Self::Sequence(list) => list.kind == Kind::Generator || !list.items.is_empty(),
            Self::Dict(dict) => !dict.entries.is_empty(),
            _ => true,
        }
    }

    pub(super) fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) | Self::Markup(text) = self { Some(text) } else { None }
    }

    pub(super) fn as_int(&self) -> Option<i64> {
        match *self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Int(number) => Some(number),
            _ => None,
        }
    }

    pub(super) fn as_float(&self) -> Option<f64> {
        if let Self::Float(number) = *self { Some(number) } else { Some(self.as_int()? as f64) }
    }

    /// The sequence, if its items can be looked up by position.
    pub(super) fn as_indexed(&self) -> Option<&Sequence> {
        let Self::Sequence(sequence) = self else { return None };
        matches!(sequence.kind, Kind::List | Kind::Tuple | Kind::Range).then_some(sequence)
    }

    /// The text, paid for as read once.
    pub(super) fn text(&self, budget: &Budget) -> Result<&str> {
        let text = self.as_str().ok_or_else(|| self.is_not("a string"))?;
        budget.spend(text.len())?;
        Ok(text)
    }

    pub(super) fn int(&self) -> Result<i64> {
        self.as_int().ok_or_else(|| self.is_not("an integer"))
    }

    pub(super) fn float(&self) -> Result<f64> {
        self.as_float().ok_or_else(|| self.is_not("a number"))
    }

    pub(super) fn length(&self, budget: &Budget) -> Result<usize> {
        match self {
            Self::Undefined(_) => Ok(0),
            Self::Text(_) | Self::Markup(_) => Ok(self.text(budget)?.chars().count()),
            Self::Sequence(list) if list.kind != Kind::Generator => Ok(list.items.len()),
            Self::Dict(dict) => Ok(dict.entries.len()),
            Self::Loop(state) => Ok(state.over.items.len()),
            _ => Err(self.is_not("something with a length")),
        }
    }

    /// What a loop over the value sees.
    pub(super) fn items(&self, budget: &Budget) -> Result<Vec<Value>> {
        match self {
            Self::Undefined(_) => Ok(Vec::new()),
            Self::Text(text) | Self::Markup(text) => {
                budget.spend(text.len() * ITEM_BYTES)?;
                text.chars().map(|c| budget.string(c.encode_utf8(&mut [0; 4]))).collect()
            }
            Self::Sequence(list) => {
                let rest = &list.items[list.taken.get()..];
                budget.spend(rest.len() * ITEM_BYTES)?;
                if list.kind == Kind::Generator {
                    list.taken.set(list.items.len());
                }
                Ok(rest.to_vec())
            }
            Self::Dict(dict) => {
                budget.spend(dict.entries.len() * ITEM_BYTES)?;
                Ok(dict.entries.iter().map(|(key, _)| key.clone()).collect())
            }
            _ => Err(self.is_not("iterable")),
        }
    }

    pub(super) fn type_name(&self) -> &'static str {
        match self {
            Self::Undefined(_) => "Undefined",
            Self::None => "NoneType",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Float(_) => "float",
            Self::Text(_) | Self::Markup(_) => "str",
            Self::Sequence(sequence) => match sequence.kind {
                Kind::List => "list",
                Kind::Tuple => "tuple",
                Kind::Range => "range",
                Kind::View(name) => name,
                Kind::Generator => "generator",
            },
            Self::Dict(_) => "dict",
            Self::Namespace(_) => "Namespace",
            Self::Macro(_) => "Macro",
            Self::Function(_) | Self::Method(..) => "function",
            Self::Loop(_) => "LoopContext",
        }
    }

    /// The error for using the value as `expected`.
    pub(super) fn is_not(&self, expected: &str) -> Error {
        match self {
            Self::Undefined(name) => invalid(format!("`{name}` is undefined")),
            _ => invalid(format!("a value of type {} is not {expected}", self.type_name())),
        }
    }
}

/// The arguments of a call.
#[derive(Clone, Default)]
pub(super) struct Arguments<'t> {
    pub positional: Vec<Value>,
    pub named: Vec<(&'t str, Value)>,
}

impl Arguments<'_> {
    /// The value that was given for each of these parameters, by position or by name.
    pub(super) fn bind<const N: usize>(&self, names: [&str; N]) -> Result<[Option<&Value>; N]> {
        if self.positional.len() > N {
            return Err(invalid(format!("a function that takes {N} arguments is given more")));
        }
        let mut bound = std::array::from_fn(|index| self.positional.get(index));
        for (name, value) in &self.named {
            match names.iter().position(|known| known == name) {
                Some(index) if bound[index].is_none() => bound[index] = Some(value),
                _ => return Err(invalid(format!("the argument `{name}` is not expected"))),
            }
        }
        Ok(bound)
    }

    pub(super) fn named(&self, name: &str) -> Option<&Value> {
        self.named.iter().find(|(given, _)| *given == name).map(|(_, value)| value)
    }
}

pub(super) fn required(argument: Option<&Value>) -> Result<&Value> {
    argument.ok_or_else(|| invalid("an argument is missing"))
}

/// An argument for which `none` stands for the default.
pub(super) fn given(argument: Option<&Value>) -> Option<&Value> {
    argument.filter(|value| !matches!(value, Value::None))
}

pub(super) fn flag(argument: Option<&Value>) -> bool {
    argument.is_some_and(Value::is_true)
}

pub(super) fn int_or(argument: Option<&Value>, default: i64) -> Result<i64> {
    given(argument).map_or(Ok(default), Value::int)
}
