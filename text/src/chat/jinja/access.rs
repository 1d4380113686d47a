//! Attributes, items and slices. `a.b` looks for an attribute first, and `a['b']` for an item.

use std::collections::HashMap;
use std::rc::Rc;

use tritpack_ternary::Result;

use super::budget::{Budget, ITEM_BYTES};
use super::value::{Loop, Value, given, int_or};
use super::{invalid, methods};

/// What it takes to look into any value.
pub(super) struct Objects<'a> {
    pub budget: &'a Budget,
    pub namespaces: Vec<HashMap<String, Value>>,
}

impl Objects<'_> {
    pub(super) fn set(&mut self, namespace: usize, name: &str, value: Value) -> Result<()> {
        if name.starts_with('_') {
            return Err(invalid(format!("a namespace cannot have the attribute `{name:.100}`")));
        }
        self.budget.spend(2 * ITEM_BYTES + name.len())?;
        self.namespaces[namespace].insert(name.into(), value);
        Ok(())
    }

    pub(super) fn attribute(&self, value: &Value, name: &str) -> Result<Value> {
        match self.own_attribute(value, name)? {
            Some(attribute) => Ok(attribute),
            None => self.item(value, &self.budget.string(name)?),
        }
    }

    pub(super) fn item(&self, value: &Value, key: &Value) -> Result<Value> {
        let place = |length: usize| {
            let index = key.as_int()?;
            usize::try_from(if index < 0 { index + length as i64 } else { index }).ok()
        };
        let item = if let Value::Dict(dict) = value {
            dict.get(self.budget, key)?
        } else if let Some(list) = value.as_indexed() {
            place(list.items.len()).and_then(|place| list.items.get(place).cloned())
        } else if let (Some(text), Some(_)) = (value.as_str(), key.as_int()) {
            let c = place(value.length(self.budget)?).and_then(|place| text.chars().nth(place));
            c.map(|c| self.budget.string(&c.to_string())).transpose()?
        } else {
            None
        };
        let name = key.as_str().unwrap_or("an item");
        match item {
            Some(item) => Ok(item),
            None => Ok(self.own_attribute(value, name)?.unwrap_or_else(|| Value::undefined(name))),
        }
    }

    /// Follows a path such as `function.name`, as the filters' `attribute` argument gives it.
    pub(super) fn follow(&self, value: &Value, path: Option<&Value>) -> Result<Value> {
        let Some(path) = given(path) else { return Ok(value.clone()) };
        if path.as_str().is_none() {
            return self.item(value, path);
        }
        path.text(self.budget)?.split('.').try_fold(value.clone(), |value, part| {
            let key = self.budget.string(part)?;
            self.item(&value, &part.parse::<u32>().map_or(key, |index| Value::Int(index.into())))
        })
    }

    pub(super) fn own_attribute(&self, value: &Value, name: &str) -> Result<Option<Value>> {
        self.budget.spend(ITEM_BYTES + name.len())?;
        if let Some(method) = methods::find(value, name) {
            return Ok(Some(Value::Method(Rc::new(value.clone()), method)));
        }
        Ok(match (value, name) {
            (Value::Undefined(_), _) => return Err(value.is_not("defined")),
            (Value::Namespace(number), _) => self.namespaces[*number].get(name).cloned(),
            (Value::Loop(state), _) => loop_attribute(state, name),
            // The sandbox hides the methods that would change a value.
            (Value::Dict(_), "clear" | "pop" | "popitem" | "setdefault" | "update") => {
                Some(Value::undefined(name))
            }
            _ => None,
        })
    }
}

fn loop_attribute(state: &Loop, name: &str) -> Option<Value> {
    let items = &state.over.items;
    let index = state.index;
    Some(match name {
        "index" => Value::count(index + 1),
        "index0" => Value::count(index),
        "revindex" => Value::count(items.len() - index),
        "revindex0" => Value::count(items.len() - index - 1),
        "first" => Value::Bool(index == 0),
        "last" => Value::Bool(index + 1 == items.len()),
        "length" => Value::count(items.len()),
        "depth" => Value::count(state.level + 1),
        "depth0" => Value::count(state.level),
        "previtem" => items[index.checked_sub(1)?].clone(),
        "nextitem" => items.get(index + 1)?.clone(),
        _ => return None,
    })
}

/// `value[start:stop:step]`.
pub(super) fn slice(budget: &Budget, value: &Value, bounds: &[Value; 3]) -> Result<Value> {
    if let Some(list) = value.as_indexed() {
        let places = places(list.items.len(), bounds)?;
        return budget.copies(list.kind, places.map(|place| &list.items[place]));
    }
    let text = value.as_str().ok_or_else(|| value.is_not("something to slice"))?;
    budget.spend(text.len() * size_of::<char>())?;
    let characters: Vec<char> = text.chars().collect();
    let sliced: String = places(characters.len(), bounds)?.map(|place| characters[place]).collect();
    budget.string(&sliced)
}

fn places(length: usize, bounds: &[Value; 3]) -> Result<impl Iterator<Item = usize> + use<>> {
    let [start, stop, step] = bounds;
    let length = length as i64;
    let step = int_or(Some(step), 1)?;
    let (first, end) = if step < 0 { (length - 1, -1) } else { (0, length) };
    let bound = |bound: &Value, default: i64| {
        let Some(bound) = given(Some(bound)) else { return Ok(default) };
        let place = bound.int().map(|index| if index < 0 { index + length } else { index });
        place.map(|place| place.clamp(first.min(end), first.max(end)))
    };
    Ok(range(bound(start, first)?, bound(stop, end)?, step)?.map(|place| place as usize))
}

/// Python's `range`.
pub(super) fn range(start: i64, stop: i64, step: i64) -> Result<impl Iterator<Item = i64>> {
    if step == 0 {
        return Err(invalid("a step is zero"));
    }
    let numbers = std::iter::successors(Some(start), move |number| number.checked_add(step));
    Ok(numbers.take_while(move |&number| if step > 0 { number < stop } else { number > stop }))
}
