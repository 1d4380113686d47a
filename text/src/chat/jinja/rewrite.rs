//! Puts filters into compiled code, for the operators that minijinja has no hook for.

use minijinja::machinery::Instruction::{self, *};
use minijinja::machinery::Instructions;

use super::{bounds, python};

/// Tells the machine to look a filter or a test up by its name each time.
const UNCACHED: u8 = !0;

/// `code` with the checks of [`bounds`] and the operators of [`python`], and its jumps adjusted.
pub(super) fn with_hooks<'a>(code: &Instructions<'a>) -> Instructions<'a> {
    let original: Vec<&Instruction> = (0..).map_while(|place| code.get(place)).collect();
    let has_markup = original.iter().any(|i| matches!(i, ApplyFilter("safe" | "e" | "escape", ..)));
    let mut rewritten = Instructions::new(code.name(), code.source());
    let mut starts = Vec::new();
    for (place, &instruction) in original.iter().enumerate() {
        let line = code.get_line(place as u32).unwrap_or(1) as u16;
        let mut add = |instruction| rewritten.add_with_line(instruction, line);
        let steps = replacement(instruction, original[place.saturating_sub(1)], has_markup);
        starts.extend(steps.into_iter().map(&mut add).min());
        if may_build_container(instruction) {
            // A filter costs fuel for each byte of a string, so strings jump over it.
            let first = add(DupTop);
            add(PerformTest(bounds::IS_CONTAINER, Some(1), UNCACHED));
            add(JumpIfFalse(first + 4));
            add(apply(bounds::MEASURE, 1));
        }
    }
    // A jump is its own replacement, and so stands at its start.
    for &start in &starts {
        if let Some(
            Jump(target)
            | JumpIfFalse(target)
            | JumpIfFalseOrPop(target)
            | JumpIfTrueOrPop(target)
            | Iterate(target)
            | BuildMacro(_, target, _),
        ) = rewritten.get_mut(start)
        {
            *target = starts.get(*target as usize).copied().unwrap_or(u32::MAX);
        }
    }
    rewritten
}

fn apply(filter: &str, arguments: u16) -> Instruction<'_> {
    ApplyFilter(filter, Some(arguments), UNCACHED)
}

/// What runs in place of `instruction`, which follows `previous`.
fn replacement<'a>(
    instruction: &Instruction<'a>,
    previous: &Instruction,
    has_markup: bool,
) -> Vec<Instruction<'a>> {
    let same = instruction.clone();
    match (instruction, previous) {
        (SetAttr(_), _) => vec![Swap, apply(bounds::STORE, 1), Swap, same],
        (Eq | Ne | Lt | Lte | Gt | Gte | In | CompareAndPreserve(_), _)
        | (PerformTest(_, Some(2), _), _) => vec![apply(bounds::MEASURE, 1), same],
        (PushLoop(_), _) => vec![apply(python::ITERATE, 1), same],
        (Add, _) if has_markup => vec![apply(python::ADDENDS, 2), UnpackList(2), same],
        (&GetAttr(name), _) if python::is_dict_method(name) => {
            vec![LoadConst(name.into()), apply(python::ATTRIBUTE, 2)]
        }
        (GetItem, LoadConst(key)) if key.as_str().is_some_and(python::is_dict_method) => {
            vec![apply(python::ITEM, 2)]
        }
        _ => vec![same],
    }
}

fn may_build_container(instruction: &Instruction) -> bool {
    matches!(
        instruction,
        BuildList(_)
            | BuildTuple(_)
            | BuildMap(_)
            | Add
            | Mul
            | Slice
            | ApplyFilter(..)
            | CallFunction(..)
            | CallMethod(..)
            | CallObject(_)
            | Lookup("varargs" | "kwargs")
    )
}
