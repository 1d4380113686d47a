//! Turns the scheduler's events for one request into text, part by part.

use std::sync::Arc;

use tritpack_runtime::Score;
use tritpack_text::Tokenizer;

use crate::failure::{Failure, Outcome};
use crate::model::Model;
use crate::prompts::Given;
use crate::question::{Question, Shape};
use crate::queue::Submission;
use crate::transcript::Transcript;
use tritpack_runtime::{Event, Finish};

/// A token whose log-probability was asked for.
pub(crate) struct Scored {
    pub token: u32,
    /// The characters before it in the choice's text.
    pub offset: usize,
    /// The first token of a prompt has none.
    pub score: Option<Score>,
}

/// A stretch of one choice, or all of it.
#[derive(Default)]
pub(crate) struct Delta {
    /// Whether the choice begins here.
    pub is_first: bool,
    pub text: String,
    pub tokens: Vec<Scored>,
    /// Why the choice ends here, if it does.
    pub finish: Option<Finish>,
}

impl Delta {
    /// Goes on with the `next` stretch.
    pub fn append(&mut self, next: Self) {
        self.text += &next.text;
        self.tokens.extend(next.tokens);
        self.finish = next.finish;
    }
}

/// The tokens of a request so far. Each prompt counts once, however many choices it has.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub prompt: usize,
    /// Those of the prompts that did not have to be computed.
    pub reused: usize,
    pub generated: usize,
}

/// A choice that has not ended.
struct Open {
    /// The characters of its echo.
    start: usize,
    transcript: Transcript,
}

/// A request in progress. Dropping it cancels what is left.
pub(crate) struct Answer {
    pub question: Question,
    pub model: Arc<Model>,
    pub usage: Usage,
    submission: Submission,
    choices: Vec<Option<Open>>,
    open_count: usize,
}

impl Answer {
    pub fn new(question: Question, model: Arc<Model>, submission: Submission) -> Self {
        let open_count = question.request.choice_count();
        let open = |_| Some(Open { start: 0, transcript: Transcript::new() });
        let choices = (0..open_count).map(open).collect();
        Self { question, model, usage: Usage::default(), submission, choices, open_count }
    }

    /// The next part of any choice with that choice's index, or nothing once all have ended.
    pub async fn next(&mut self) -> Outcome<Option<(usize, Delta)>> {
        while self.open_count > 0 {
            let (index, event) = self.submission.next().await.ok_or_else(Failure::stopping)?;
            // The scheduler may have got further before it heard of a stop text.
            let Some(mut open) = self.choices[index].take() else { continue };
            let part = match event {
                Event::Prompt { reused, scores } => self.begin(index, &mut open, reused, scores),
                Event::Token { token, score } => self.extend(&mut open, token, score),
                Event::End(finish) => {
                    self.open_count -= 1;
                    let text = open.transcript.finish();
                    return Ok(Some((
                        index,
                        Delta { text, finish: Some(finish), ..Delta::default() },
                    )));
                }
                Event::Failed(error) => return Err(Failure::internal(&error)),
            };
            if part.finish.is_some() {
                self.open_count -= 1;
                self.submission.cancel(index);
            } else {
                self.choices[index] = Some(open);
            }
            return Ok(Some((index, part)));
        }
        Ok(None)
    }

    fn begin(&mut self, index: usize, open: &mut Open, reused: usize, scores: Vec<Score>) -> Delta {
        let request = &self.question.request;
        let prompt = index / request.copies;
        let tokens = &request.prompts[prompt].tokens;
        if index.is_multiple_of(request.copies) {
            self.usage.prompt += tokens.len();
            self.usage.reused += reused;
        }
        let mut part = Delta { is_first: true, ..Delta::default() };
        let Some(echoes) = &self.question.echoes else { return part };
        let tokenizer = &self.model.tokenizer;
        part.text = match &echoes[prompt] {
            Given::Text(text) => text.clone(),
            Given::Tokens(tokens) => {
                let bytes: Vec<u8> =
                    tokens.iter().flat_map(|&token| tokenizer.say(token)).collect();
                String::from_utf8_lossy(&bytes).into_owned()
            }
        };
        open.start = part.text.chars().count();
        if request.prompt_scores.is_some() {
            let scores = [None].into_iter().chain(scores.into_iter().map(Some));
            let max_requests = tokens.iter().zip(offsets(tokens, &part.text, tokenizer));
            let scored = |((&token, offset), score)| Scored { token, offset, score };
            part.tokens = max_requests.zip(scores).map(scored).collect();
        }
        part
    }

    fn extend(&mut self, open: &mut Open, token: u32, score: Option<Score>) -> Delta {
        self.usage.generated += 1;
        let tokenizer = &self.model.tokenizer;
        let is_stop = tokenizer.is_stop(token);
        let offset = open.start + open.transcript.length();
        let bytes = if is_stop { Vec::new() } else { tokenizer.say(token) };
        let release = open.transcript.push(&bytes, &self.question.stops);
        // A chat scores only its content. Harnesses count on a completion's last token being there.
        let is_listed = score.is_some() && !(is_stop && self.question.shape == Shape::Chat);
        Delta {
            is_first: false,
            text: release.text,
            tokens: is_listed.then_some(Scored { token, offset, score }).into_iter().collect(),
            finish: release.is_stopped.then_some(Finish::Stop),
        }
    }
}

/// Where each of a prompt's `tokens` begins in its `text`, in characters.
fn offsets(tokens: &[u32], text: &str, tokenizer: &Tokenizer) -> Vec<usize> {
    let is_continuation = |byte: u8| byte & 0xc0 == 0x80;
    let mut rest = text.as_bytes();
    let mut begun = 0;
    let mut offsets = Vec::new();
    for &token in tokens {
        let is_inside_a_character = rest.first().copied().is_some_and(is_continuation);
        offsets.push(begun - usize::from(is_inside_a_character));
        // The tokenizer may have put a start token or a space in, which the text does not have.
        let spelling = tokenizer.spell(token);
        let forms = [Some(&spelling[..]), spelling.strip_prefix(b" ")];
        let found = forms.into_iter().flatten().find(|form| rest.starts_with(form));
        let length = found.map_or_else(|| tokenizer.say(token).len(), <[u8]>::len);
        let (passed, later) = rest.split_at(length.min(rest.len()));
        begun += passed.iter().filter(|&&byte| !is_continuation(byte)).count();
        rest = later;
    }
    offsets
}
