//! Finds out what a Jinja chat template does, by rendering it.
//!
//! Nearly every template puts a fixed text before each message, which depends only on that
//! message's role and on the one before. Short conversations with marks for contents show those
//! texts. Longer ones then show whether they are all that the template does.

use tritpack_ternary::{Code, Error, ErrorKind, Result, Vocabulary};

use self::Role::{Assistant, System, User};

/// The conversations that a format must render as the template does.
const TRIALS: [&[Role]; 5] = [
    &[User],
    &[System, User],
    &[User, Assistant, User],
    &[System, User, Assistant, User],
    &[System, User, Assistant, User, Assistant, User],
];

/// What their messages say, in turn.
const CONTENTS: [&str; 4] =
    ["Who art thou?", " \n Two\n\nlines. \n", "{{ .Prompt }} {% raw %} \"\"\" <b>&\\n é 😀", "7"];

/// ollama joins two messages of one role with this.
pub(super) const JOINT: &str = "\n\n";

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    System,
    User,
    Assistant,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            System => "system",
            User => "user",
            Assistant => "assistant",
        }
    }
}

/// How a message is written after another.
pub(super) struct Turn {
    /// The role of the message before, unless this is the first.
    pub after: Option<Role>,
    pub role: Role,
    /// What stands between the two contents.
    pub lead: String,
    /// Whether the content loses the white space at its start.
    pub trims_start: bool,
    /// Whether it loses that at its end.
    pub trims_end: bool,
}

impl Turn {
    fn trim<'a>(&self, content: &'a str) -> &'a str {
        let content = if self.trims_start { content.trim_start() } else { content };
        if self.trims_end { content.trim_end() } else { content }
    }
}

/// A chat template as fixed texts between messages.
pub(super) struct ChatFormat {
    /// A message that has no turn here is written as the user's.
    pub turns: Vec<Turn>,
    /// What follows the user's last message, and asks for the answer.
    pub ending: String,
}

impl ChatFormat {
    /// The format of the vocabulary's template. A refusal says why it has none.
    pub(super) fn of(vocabulary: &Vocabulary) -> Result<Self> {
        let alone = render(vocabulary, &[(User, mark(0))])?;
        let halves = alone.split_once(&mark(0));
        let (_, ending) = halves.ok_or_else(|| no_format("it rewrites the user's message"))?;
        let mut format = Self { turns: Vec::new(), ending: ending.to_owned() };
        for after in [None, Some(System), Some(User), Some(Assistant)] {
            for role in [System, User, Assistant] {
                let joined = || (after == Some(role)).then(|| turn(after, role, JOINT));
                format.turns.extend(observe(vocabulary, after, role)?.or_else(joined));
            }
        }
        format.try_out(vocabulary)?;
        Ok(format)
    }

    fn try_out(&self, vocabulary: &Vocabulary) -> Result<()> {
        // Many templates refuse a system message or pass over it, and are sound without one.
        for roles in TRIALS.into_iter().filter(|roles| roles[0] != System || self.takes_system()) {
            for first in 0..CONTENTS.len() {
                let contents = CONTENTS.iter().cycle().skip(first).map(|&text| text.to_owned());
                let messages: Vec<_> = roles.iter().copied().zip(contents).collect();
                if self.render(&messages) != Some(render(vocabulary, &messages)?) {
                    let roles: Vec<&str> = roles.iter().map(|role| role.name()).collect();
                    let roles = roles.join(", ");
                    return Err(no_format(&format!("the two differ on the turns {roles}")));
                }
            }
        }
        Ok(())
    }

    /// What the Go template makes of `messages`, which end with the user's, if each has a turn.
    fn render(&self, messages: &[(Role, String)]) -> Option<String> {
        let mut prompt = String::new();
        let mut after = None;
        for (role, content) in messages {
            let turn = self.turn(after, *role)?;
            prompt += &turn.lead;
            prompt += turn.trim(content);
            after = Some(*role);
        }
        Some(prompt + &self.ending)
    }

    fn turn(&self, after: Option<Role>, role: Role) -> Option<&Turn> {
        self.turns.iter().find(|turn| turn.after == after && turn.role == role)
    }

    pub(super) fn takes_system(&self) -> bool {
        self.turn(None, System).is_some()
    }

    /// Takes `token` off the start of every prompt, and says whether all had it.
    pub(super) fn strip_start(&mut self, token: &str) -> bool {
        let mut all_had_it = true;
        for turn in self.turns.iter_mut().filter(|turn| turn.after.is_none()) {
            match turn.lead.strip_prefix(token) {
                Some(rest) => turn.lead = rest.to_owned(),
                None => all_had_it = false,
            }
        }
        all_had_it
    }
}

fn turn(after: Option<Role>, role: Role, lead: &str) -> Turn {
    Turn { after, role, lead: lead.to_owned(), trims_start: false, trims_end: false }
}

/// A content that no template has in its own text.
fn mark(place: usize) -> String {
    format!("Tritpack{place}Mark")
}

fn no_format(reason: &str) -> Error {
    Error::refused(Code::NoOllamaTemplate, reason, "")
}

/// Whether the template is the cause. A lack of memory or threads says nothing about it.
pub(super) fn is_refusal(error: &Error) -> bool {
    error.kind() == ErrorKind::Refused
}

fn render(vocabulary: &Vocabulary, messages: &[(Role, String)]) -> Result<String> {
    let messages = messages.iter().map(|(role, content)| (role.name(), content.as_str()));
    tritpack_text::render_turns(vocabulary, messages)
}

/// How the template writes a message of `role` after one of `after`, if it does.
fn observe(vocabulary: &Vocabulary, after: Option<Role>, role: Role) -> Result<Option<Turn>> {
    let render = |messages: &[(Role, String)]| match render(vocabulary, messages) {
        // A prompt without the marks shows no turn.
        Err(error) if is_refusal(&error) => Ok(String::new()),
        prompt => prompt,
    };
    let mut roles = match after {
        Some(Assistant) => vec![User, Assistant],
        _ => Vec::from_iter(after),
    };
    let place = roles.len();
    roles.push(role);
    roles.extend((role != User).then_some(User));
    let mut messages: Vec<_> = roles.into_iter().zip((0..).map(mark)).collect();
    let plain = render(&messages)?;
    let lead = plain.split_once(&mark(place)).and_then(|(before, _)| match after {
        Some(_) => Some(before.split_once(&mark(place - 1))?.1),
        None => Some(before),
    });
    let Some(lead) = lead else { return Ok(None) };

    let padded = format!(" \t{}\t ", mark(place));
    messages[place].1.clone_from(&padded);
    let with_padding = render(&messages)?;
    Ok(with_padding.contains(&mark(place)).then(|| Turn {
        trims_start: !with_padding.contains(padded.trim_end()),
        trims_end: !with_padding.contains(padded.trim_start()),
        ..turn(after, role, lead)
    }))
}
