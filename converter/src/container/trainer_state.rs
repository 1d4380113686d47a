//! Finds a model's weights among what else a trainer has saved: its optimizer, its step, its
//! settings, and often a moving average of the weights.

use std::collections::{BTreeMap, BTreeSet};

use tritpack_ternary::{Code, Error, Result, Warning, text};

/// The names under which trainers keep the model.
const MODEL: [&str; 9] = [
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "module",
    "net",
    "network",
    "params",
    "weights",
];

/// The first words of the names under which they keep tensors that are no part of it.
const NOT_MODEL: [&str; 9] = [
    "optim",
    "optimizer",
    "opt_state",
    "scheduler",
    "lr_scheduler",
    "scaler",
    "rng",
    "ema",
    "model_ema",
];

/// An entry of a checkpoint, with the tensors at or below it.
#[derive(Default)]
pub(super) struct Entry<'a> {
    children: BTreeMap<&'a str, Entry<'a>>,
    /// Whether it is a tensor of two or more dimensions.
    is_matrix: bool,
    is_optimizer: bool,
}

/// Where the model is.
pub(super) struct Selection {
    /// What the names of its tensors start with.
    pub(super) prefix: String,
    /// The entries that are no part of it, by their whole names.
    pub(super) left_out: Vec<String>,
}

impl Selection {
    /// The name that the model itself gives the entry `name`, if that is part of it.
    pub(super) fn own_name<'a>(&self, name: &'a str) -> Option<&'a str> {
        let is_in = |entry: &String| {
            name.strip_prefix(entry).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        name.strip_prefix(&self.prefix).filter(|_| !self.left_out.iter().any(is_in))
    }
}

impl<'a> Entry<'a> {
    /// A tensor of so many `dimensions`.
    pub(super) fn tensor(dimensions: usize) -> Self {
        Self { is_matrix: dimensions > 1, ..Self::default() }
    }

    /// A dictionary. PyTorch's optimizers are known by their `param_groups`, whatever their name.
    pub(super) fn dictionary(children: BTreeMap<&'a str, Self>) -> Self {
        Self { is_optimizer: children.contains_key("param_groups"), children, is_matrix: false }
    }

    /// A list, which counts as an optimizer if it holds one.
    pub(super) fn list(items: impl Iterator<Item = Self>) -> Self {
        items.fold(Self::default(), |list, item| Self {
            is_matrix: list.is_matrix || item.holds_matrix(),
            is_optimizer: list.is_optimizer || item.is_optimizer,
            ..list
        })
    }

    fn holds_matrix(&self) -> bool {
        self.is_matrix || self.children.values().any(Self::holds_matrix)
    }

    /// Descends to the dictionary that is the model.
    pub(super) fn select(&self) -> Result<Selection> {
        let mut selection = Selection { prefix: String::new(), left_out: Vec::new() };
        let mut entry = self;
        loop {
            let holders = entry.children.iter().filter(|(_, child)| child.holds_matrix());
            let (others, mut parts): (Vec<_>, Vec<_>) =
                holders.partition(|(name, child)| child.is_optimizer || is_trainer_state(name));
            // A moving average alone is the model.
            if parts.is_empty() {
                parts.extend(others.iter().filter(|(_, child)| !child.is_optimizer));
            }
            let named: Vec<_> = parts.iter().filter(|(name, _)| MODEL.contains(name)).collect();
            let only = match (&parts[..], &named[..]) {
                ([only], _) | (_, &[only]) => Some(only).filter(|(_, e)| !e.children.is_empty()),
                _ => None,
            };
            let is_kept = |name: &str| match only {
                Some((only, _)) => name == **only,
                None => !is_trainer_state(name) && !entry.children[name].is_optimizer,
            };
            let is_reported =
                |name: &&&str| only.is_none() || entry.children[**name].holds_matrix();
            let left_out = entry.children.keys().filter(|name| !is_kept(name)).filter(is_reported);
            selection.left_out.extend(left_out.map(|name| format!("{}{name}", selection.prefix)));
            let Some(&(name, child)) = only else {
                return refuse_copies(&parts).map(|()| selection);
            };
            selection.prefix += &format!("{name}.");
            entry = child;
        }
    }
}

/// Whether an entry's name, or the first part of a tensor's, says that it is no part of the model.
pub(super) fn is_trainer_state(name: &str) -> bool {
    let first = name.split('.').next().unwrap_or_default();
    let is_word = |start: &&str| {
        first.strip_prefix(start).is_some_and(|rest| rest.is_empty() || rest.starts_with('_'))
    };
    NOT_MODEL.iter().any(is_word)
}

/// Refuses state dicts with the same tensors, such as a teacher's and a student's.
fn refuse_copies(parts: &[(&&str, &Entry)]) -> Result<()> {
    let mut seen = BTreeMap::new();
    for (name, part) in parts {
        let matrices = part.children.iter().filter(|(_, child)| child.holds_matrix());
        let keys: BTreeSet<_> = matrices.map(|(key, _)| key).collect();
        // Numbered layers are alike too, but their own tensors have no full stop in their names.
        let is_state_dict = keys.iter().any(|key| key.contains('.'));
        if let Some(other) = seen.insert(keys, name).filter(|_| is_state_dict) {
            let message = format!("it holds two models, `{other:.100}` and `{name:.100}`");
            let hint = "save the state dict of the one that you mean alone";
            return Err(Error::refused(Code::Inconsistent, message, hint));
        }
    }
    Ok(())
}

/// Tells of the entries that were `left_out`, if there are any.
pub(super) fn warning(left_out: &[String]) -> Option<Warning> {
    const SHOWN: usize = 10;
    let names = text::list(left_out.iter().take(SHOWN).map(|name| format!("`{name:.100}`")), "and");
    let message = format!("left out the trainer's {names}");
    (!left_out.is_empty()).then(|| Warning::new(Code::TensorsLeftOut, message))
}
