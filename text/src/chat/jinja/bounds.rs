//! Bounds on the values that a template builds.
//!
//! Fuel pays for a list's slots, but not for what they refer to. So `[v, v]` in a loop cheaply
//! doubles what printing or comparing `v` takes, and `[v]` nests until dropping it overflows the
//! stack. Here each instruction that may yield a list or a map is followed by one that measures it.

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};
use tritpack_ternary::limits;

use super::{invalid, too_deep};

// The names of our filters and our test. No template can spell them.
const IS_CONTAINER: &str = "$container";
const MEASURE: &str = "$measure";
const STORE: &str = "$store";
const ITERATE: &str = "$iterate";

pub(super) fn install(environment: &mut Environment) {
    environment.add_test(IS_CONTAINER, |value: &Value| value.as_object().is_some());
    environment.add_filter(MEASURE, measure);
    environment.add_filter(STORE, |value: Value| match is_stateful(&value) {
        true => Err(stateful_item()),
        false => Ok(value),
    });
    // minijinja loops over none as over an empty list.
    environment.add_filter(ITERATE, |value: Value| match value.is_none() {
        true => Err(invalid("none is not iterable")),
        false => Ok(value),
    });
}

/// `code` with the checks put in, and its jumps adjusted.
pub(super) fn with_checks<'a>(code: &Instructions<'a>) -> Instructions<'a> {
    use Instruction::*;
    /// Tells the machine to look the name up each time.
    const UNCACHED: u8 = !0;
    let apply = |filter| ApplyFilter(filter, Some(1), UNCACHED);
    let mut checked = Instructions::new(code.name(), code.source());
    let mut starts = Vec::new();
    let mut places = Vec::new();
    for (place, instruction) in (0..).map_while(|place| Some((place, code.get(place)?))) {
        let line = code.get_line(place).unwrap_or(1) as u16;
        let mut add = |instruction| checked.add_with_line(instruction, line);
        let before = match instruction {
            SetAttr(_) => vec![Swap, apply(STORE), Swap],
            PushLoop(_) => vec![apply(ITERATE)],
            Eq | Ne | Lt | Lte | Gt | Gte | In | CompareAndPreserve(_) => vec![apply(MEASURE)],
            PerformTest(_, Some(2), _) => vec![apply(MEASURE)],
            _ => Vec::new(),
        };
        let start = before.into_iter().map(&mut add).min();
        let own = add(instruction.clone());
        starts.push(start.unwrap_or(own));
        places.push(own);
        if let BuildList(_)
        | BuildTuple(_)
        | BuildMap(_)
        | Add
        | Mul
        | Slice
        | ApplyFilter(..)
        | CallFunction(..)
        | CallMethod(..)
        | CallObject(_)
        | Lookup("varargs" | "kwargs") = instruction
        {
            // A filter costs fuel for each byte of a string, so strings go around it.
            add(DupTop);
            add(PerformTest(IS_CONTAINER, Some(1), UNCACHED));
            add(JumpIfFalse(own + 5));
            add(apply(MEASURE));
        }
    }
    for place in places {
        if let Some(
            Jump(target)
            | JumpIfFalse(target)
            | JumpIfFalseOrPop(target)
            | JumpIfTrueOrPop(target)
            | Iterate(target)
            | BuildMacro(_, target, _),
        ) = checked.get_mut(place)
        {
            *target = starts.get(*target as usize).copied().unwrap_or(u32::MAX);
        }
    }
    checked
}

/// A value with all that it holds, counted as often as it is held.
#[derive(Default)]
pub(super) struct Size {
    pub(super) values: u64,
    /// The bytes of its strings.
    pub(super) bytes: u64,
}

impl Size {
    pub(super) fn of_input(value: &Value) -> Result<Self, Error> {
        let mut size = Self::default();
        size.add(value, 0, u64::MAX)?;
        Ok(size)
    }

    /// The size of `value`, if the fuel that is left would pay for printing it.
    pub(super) fn within_fuel(state: &State, value: &Value) -> Result<Self, Error> {
        let mut size = Self::default();
        size.add(value, 0, state.fuel_levels().map_or(u64::MAX, |(_, left)| left))?;
        Ok(size)
    }

    /// The fuel that printing the value takes, at the least.
    pub(super) fn printing_cost(&self) -> u64 {
        self.values + self.bytes / 64
    }

    fn add(&mut self, value: &Value, depth: u64, fuel: u64) -> Result<(), Error> {
        self.values += 1;
        self.bytes += value.as_str().map_or(0, |text| text.len() as u64);
        if self.printing_cost() > fuel {
            return Err(ErrorKind::OutOfFuel.into());
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        if depth >= limits::TEMPLATE_DEPTH.max {
            return Err(Error::new(ErrorKind::OutOfFuel, too_deep()));
        }
        if depth > 0 && is_stateful(value) {
            return Err(stateful_item());
        }
        if value.kind() == ValueKind::Map {
            let mut parts = object.try_iter_pairs().into_iter().flatten().flat_map(<[_; 2]>::from);
            parts.try_for_each(|part| self.add(&part, depth + 1, fuel))
        } else {
            object
                .try_iter()
                .into_iter()
                .flatten()
                .try_for_each(|item| self.add(&item, depth + 1, fuel))
        }
    }
}

/// Pays for visiting all of `value`. A lazy sequence becomes a list, since it may wrap others.
fn measure(state: &State, value: Value) -> Result<Value, Error> {
    let is_lazy = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
        && !value.is_tuple()
        && value.downcast_object_ref::<Vec<Value>>().is_none();
    let value = match is_lazy {
        true => {
            let items = value.try_iter()?.checked().map(|item| state.consume_fuel(1).and(item));
            items.collect::<Result<Vec<_>, _>>()?.into()
        }
        false => value,
    };
    let size = Size::within_fuel(state, &value)?;
    state.consume_fuel(size.values / 2 + size.bytes / 1024)?;
    Ok(value)
}

/// Whether `value` is a namespace, a loop or a macro. What those refer to changes after they are
/// measured, and may be themselves.
fn is_stateful(value: &Value) -> bool {
    let name = value.as_object().map_or("", |object| object.type_name());
    ["::Namespace", "::Loop", "::Macro"].iter().any(|end| name.ends_with(end))
}

fn stateful_item() -> Error {
    invalid("keeping a namespace, a loop or a macro inside another value is not supported")
}
