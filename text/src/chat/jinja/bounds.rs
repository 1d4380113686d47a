//! Bounds on the values that a template builds.
//!
//! Fuel pays for a list's slots, but not for what they refer to. So `[v, v]` in a loop cheaply
//! doubles what printing or comparing `v` takes, and `[v]` nests until dropping it overflows the
//! stack. So each list or map is measured when it is built, and again when it is compared.

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};
use tritpack_ternary::limits;

use super::{invalid, too_deep};

// The names of the hooks. No template can spell them.
pub(super) const IS_CONTAINER: &str = "$container";
pub(super) const MEASURE: &str = "$measure";
pub(super) const STORE: &str = "$store";

pub(super) fn install(environment: &mut Environment) {
    environment.add_test(IS_CONTAINER, |value: &Value| value.as_object().is_some());
    environment.add_filter(MEASURE, measure);
    environment.add_filter(STORE, |value: Value| match is_stateful(&value) {
        true => Err(stateful_item()),
        false => Ok(value),
    });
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
    fn within_fuel(state: &State, value: &Value) -> Result<Self, Error> {
        let mut size = Self::default();
        size.add(value, 0, state.fuel_levels().map_or(u64::MAX, |(_, left)| left))?;
        Ok(size)
    }

    /// The fuel that printing the value takes, at the least.
    fn printing_cost(&self) -> u64 {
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

/// Pays beforehand for formatting with `pattern`, which minijinja charges for only afterwards. Each
/// field may print any of the `arguments`, and each number may be a field's width.
pub(super) fn pay_for_format(
    state: &State,
    pattern: &str,
    arguments: &[Value],
) -> Result<(), Error> {
    let size = Size::within_fuel(state, &arguments.iter().cloned().collect())?;
    state.consume_fuel(pattern.matches(['{', '%']).count() as u64 * size.printing_cost())?;
    let mut numbers =
        pattern.split(|c: char| !c.is_ascii_digit()).filter_map(|run| run.parse().ok());
    numbers.try_for_each(|width: u64| state.consume_fuel(width / 16))
}

/// Whether `value` is a namespace, a loop or a macro. What those refer to changes after they are
/// measured, and may be themselves.
pub(super) fn is_stateful(value: &Value) -> bool {
    let name = value.as_object().map_or("", |object| object.type_name());
    ["::Namespace", "::Loop", "::Macro"].iter().any(|end| name.ends_with(end))
}

fn stateful_item() -> Error {
    invalid("keeping a namespace, a loop or a macro inside another value is not supported")
}
