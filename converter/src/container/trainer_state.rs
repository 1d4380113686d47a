//! Finds a model's weights among what else a trainer has saved: its optimizer, its step, its
//! settings, and often a moving average of the weights.

use std::collections::BTreeMap;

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
const NOT_MODEL: [&str; 10] = [
    "callbacks",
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
    /// The shape of the tensor that it is, or of each in a list.
    shapes: Vec<Vec<usize>>,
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
    pub(super) fn tensor(shape: &[usize]) -> Self {
        Self { shapes: vec![shape.to_vec()], ..Self::default() }
    }

    /// A dictionary. PyTorch's optimizers are known by their `param_groups`, whatever their name.
    pub(super) fn dictionary(children: BTreeMap<&'a str, Self>) -> Self {
        Self { is_optimizer: children.contains_key("param_groups"), children, shapes: Vec::new() }
    }

    /// A list, which counts as an optimizer if it holds one.
    pub(super) fn list(items: impl Iterator<Item = Self>) -> Self {
        items.fold(Self::default(), |mut list, item| {
            list.shapes.extend(item.all_shapes().into_iter().map(<[_]>::to_vec));
            list.is_optimizer |= item.is_optimizer;
            list
        })
    }

    fn all_shapes(&self) -> Vec<&[usize]> {
        let inner = self.children.values().flat_map(Self::all_shapes);
        self.shapes.iter().map(Vec::as_slice).chain(inner).collect()
    }

    fn holds_matrix(&self) -> bool {
        self.shapes.iter().any(|shape| shape.len() > 1)
            || self.children.values().any(Self::holds_matrix)
    }

    /// The names and shapes of its matrices, which a copy of a model shares with that model.
    fn matrices(&self) -> Vec<(&str, Vec<&[usize]>)> {
        let holders = self.children.iter().filter(|(_, child)| child.holds_matrix());
        holders.map(|(name, child)| (*name, child.all_shapes())).collect()
    }

    fn is_state(&self, name: &str) -> bool {
        self.children[name].is_optimizer
            || is_trainer_state(name, |other| self.children.contains_key(other))
    }

    /// Descends to the dictionary that is the model.
    pub(super) fn select(&self) -> Result<Selection> {
        let mut selection = Selection { prefix: String::new(), left_out: Vec::new() };
        let mut entry = self;
        loop {
            let holders = entry.children.iter().filter(|(_, child)| child.holds_matrix());
            let (others, mut parts): (Vec<_>, Vec<_>) =
                holders.partition(|(name, _)| entry.is_state(name));
            // A moving average alone is the model.
            if parts.is_empty() {
                parts.extend(others.iter().filter(|(_, child)| !child.is_optimizer));
            }
            let named: Vec<_> = parts.iter().filter(|(name, _)| MODEL.contains(name)).collect();
            let has_only_copies =
                |model: &Self| parts.iter().all(|(_, part)| part.matrices() == model.matrices());
            let only = match (&parts[..], &named[..]) {
                ([only], _) | (_, &[only]) => Some(only),
                _ => None,
            };
            let only =
                only.filter(|(_, model)| !model.children.is_empty() && has_only_copies(model));
            let is_kept =
                |name: &str| only.map_or(!entry.is_state(name), |(only, _)| name == **only);
            let is_reported =
                |name: &&&str| only.is_none() || !entry.children[**name].all_shapes().is_empty();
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

/// Whether the name of an entry or a tensor says that it is no part of the model. A module may be
/// named like a trainer's state, so its parameter counts only as the copy of one that `exists`.
pub(super) fn is_trainer_state(name: &str, exists: impl Fn(&str) -> bool) -> bool {
    let (first, rest) = name.split_once('.').unwrap_or((name, ""));
    let is_word = |start: &&str| {
        first.strip_prefix(start).is_some_and(|rest| rest.is_empty() || rest.starts_with('_'))
    };
    let is_copy = || {
        let rest = rest.strip_prefix("module.").unwrap_or(rest);
        exists(rest) || MODEL.iter().any(|model| exists(&format!("{model}.{rest}")))
    };
    match name.rsplit_once('.').map(|(_, last)| last) {
        Some("exp_avg" | "exp_avg_sq" | "momentum_buffer") => true,
        Some("weight" | "bias") => NOT_MODEL.iter().any(is_word) && is_copy(),
        _ => NOT_MODEL.iter().any(is_word),
    }
}

/// Refuses state dicts with the same tensors, such as a teacher's and a student's.
fn refuse_copies(parts: &[(&&str, &Entry)]) -> Result<()> {
    let mut seen = BTreeMap::new();
    for (name, part) in parts {
        let matrices = part.matrices();
        // Numbered layers are alike too, but their own tensors have no full stop in their names.
        let is_state_dict = matrices.iter().any(|(key, _)| key.contains('.'));
        if let Some(other) = seen.insert(matrices, name).filter(|_| is_state_dict) {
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
