//! Spells a chat format in Go's template language.
//!
//! The model's own texts become string literals, and a message's content is only ever printed. So
//! neither can act as part of the template, or of the Modelfile around it.

use super::format::{ChatFormat, JOINT, Role, Turn};

/// ollama's templates have no function that trims, so these loops drop a byte at a time. The
/// numbers are ASCII's white space. They have no subtraction either: `len (slice $text 1)` is the
/// last byte's place.
const TRIMMING: &str = "
  {{- if $trimsStart }}{{ range len $text }}
    {{- if eq (index $text 0) 9 10 11 12 13 32 }}{{ $text = slice $text 1 }}{{ else }}{{ break }}{{ end }}
  {{- end }}{{ end }}
  {{- if $trimsEnd }}{{ range len $text }}{{ $last := len (slice $text 1) }}
    {{- if eq (index $text $last) 9 10 11 12 13 32 }}{{ $text = slice $text 0 $last }}{{ else }}{{ break }}{{ end }}
  {{- end }}{{ end }}";

/// The template of `format`. A last message of the assistant is left open, to be continued.
pub(super) fn template(format: &ChatFormat) -> String {
    let trims = format.turns.iter().any(|turn| turn.trims_start || turn.trims_end);
    let mut go = String::from("{{- $after := `start` }}\n{{- range .Messages }}");
    go += "\n  {{- $text := .Content }}{{ $role := .Role }}";
    if trims {
        go += "{{ $trimsStart := false }}{{ $trimsEnd := false }}";
    }
    // The user's turns come last, and take each message that no other has.
    let (users, others): (Vec<_>, Vec<_>) = format.turns.iter().partition(|t| t.role == Role::User);
    for (place, turn) in others.into_iter().chain(users).enumerate() {
        go += if place == 0 { "\n  {{- if " } else { "\n  {{- else if " };
        go += &branch(turn);
    }
    go = go + "\n  {{- else }}{{ $role = `user` }}" + &print(JOINT) + "{{ end }}";
    if trims {
        go += TRIMMING;
    }
    go += "\n  {{- $text }}{{ $after = $role }}\n{{- end }}";
    go + "\n{{- if eq $after `user` }}" + &print(&format.ending) + "{{ end }}"
}

/// The condition of `turn`, and what is done under it.
fn branch(turn: &Turn) -> String {
    let after = turn.after.map_or("start", Role::name);
    let mut go = match turn.role {
        Role::User => format!("eq $after `{after}` }}}}{{{{ $role = `user` }}}}"),
        role => format!("and (eq $after `{after}`) (eq .Role `{}`) }}}}", role.name()),
    };
    go += &print(&turn.lead);
    if turn.trims_start {
        go += "{{ $trimsStart = true }}";
    }
    if turn.trims_end {
        go += "{{ $trimsEnd = true }}";
    }
    go
}

/// The action that prints `text`. It is all printable ASCII, and its only quotes are the outer two.
fn print(text: &str) -> String {
    let escape = |c: char| match c {
        '\n' => "\\n".to_owned(),
        ' '..='~' if !matches!(c, '"' | '\\') => c.to_string(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("{{{{ \"{}\" }}}}", text.chars().map(escape).collect::<String>())
}
