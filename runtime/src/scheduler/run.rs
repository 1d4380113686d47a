//! A job that has a slot, and takes part in each pass.

use std::collections::BTreeSet;

use crate::{Batch, Runner, Sampler, Score, Wanted};
use tritpack_ternary::Result;

use super::job::Job;
use super::request::{Event, Finish};
use super::slot::Slot;

pub(super) struct Run {
    pub job: Job,
    pub slot: Slot,
    /// The positions at which recurrent state is to be saved. No piece reaches across one.
    pub marks: BTreeSet<usize>,
    /// The prompt, and then what has been generated.
    tokens: Vec<u32>,
    sampler: Sampler,
    reused: usize,
    /// It has passes to itself up to this position, at which a pass that it was in has failed.
    alone_until: usize,
    has_ended: bool,
}

impl Run {
    /// `slot` must hold a start of the job's prompt.
    pub fn new(job: Job, slot: Slot) -> Result<Self> {
        Ok(Self {
            marks: BTreeSet::new(),
            tokens: job.prompt().to_vec(),
            sampler: Sampler::new(job.request.sampling.clone(), job.seed())?,
            reused: slot.tokens.len(),
            alone_until: 0,
            has_ended: false,
            job,
            slot,
        })
    }

    /// The tokens that the model has taken.
    pub fn position(&self) -> usize {
        self.slot.tokens.len()
    }

    /// The tokens that it could take in the next pass.
    pub fn pending(&self) -> usize {
        let mark = self.marks.range(self.position() + 1..self.tokens.len() + 1).next();
        mark.unwrap_or(&self.tokens.len()) - self.position()
    }

    fn generated(&self) -> usize {
        self.tokens.len() - self.job.prompt().len()
    }

    /// Whether it is past its prompt, and so takes one token in each pass.
    pub fn is_generating(&self) -> bool {
        self.generated() > 0
    }

    /// Whether it wants the logits of every token that it takes.
    pub fn is_scoring(&self) -> bool {
        self.job.request.prompt_scores.is_some() && !self.is_generating()
    }

    pub fn is_suspect(&self) -> bool {
        self.position() < self.alone_until
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Whether the likeliest token is all that it needs to know of the next pass.
    pub fn needs_only_likeliest(&self) -> bool {
        self.sampler.is_greedy() && !self.is_scoring() && self.job.request.token_scores.is_none()
    }

    /// How many rows of logits a piece of `length` tokens gives.
    pub fn rows(&self, length: usize) -> usize {
        match self.wanted(length) {
            Wanted::All => length,
            Wanted::Last => 1,
            Wanted::None => 0,
        }
    }

    fn wanted(&self, length: usize) -> Wanted {
        if self.is_scoring() {
            Wanted::All
        } else if self.position() + length == self.tokens.len() {
            Wanted::Last
        } else {
            Wanted::None
        }
    }

    /// Puts its next `length` tokens into `batch`.
    pub fn join<'a>(&'a mut self, batch: &mut Batch<'a>, length: usize) {
        let wanted = self.wanted(length);
        let piece = &self.tokens[self.position()..][..length];
        batch.push(&mut self.slot.sequence, piece, wanted);
    }

    /// Goes on after a pass that took `length` of its tokens, and gave these `logits` for them.
    pub fn take_logits(&mut self, length: usize, logits: &[&[f32]], stops: &[u32]) -> Vec<Event> {
        if let Some(top_count) = self.job.request.prompt_scores.filter(|_| self.is_scoring()) {
            let rows = self.tokens[self.position() + 1..].iter().zip(logits);
            self.slot.scores.extend(rows.map(|(&token, row)| Score::of(token, row, top_count)));
        }
        let top_count = self.job.request.token_scores;
        self.advance(length, stops, |sampler| {
            let row = logits[logits.len() - 1];
            let token = sampler.pick(row);
            (token, top_count.map(|top_count| Score::of(token, row, top_count)))
        })
    }

    /// The same after a pass that gave only the likeliest token of each row.
    pub fn take_likeliest(&mut self, length: usize, tokens: &[u32], stops: &[u32]) -> Vec<Event> {
        self.advance(length, stops, |_| (tokens[0], None))
    }

    fn advance(
        &mut self,
        length: usize,
        stops: &[u32],
        pick: impl FnOnce(&mut Sampler) -> (u32, Option<Score>),
    ) -> Vec<Event> {
        let start = self.position();
        self.slot.tokens.extend(&self.tokens[start..start + length]);
        let mut events = Vec::new();
        if self.position() < self.tokens.len() {
            return events;
        }
        if !self.is_generating() {
            events.push(Event::Prompt { reused: self.reused, scores: self.prompt_scores() });
        }
        let mut is_stopped = false;
        if self.generated() < self.job.max_tokens {
            let (token, score) = pick(&mut self.sampler);
            self.tokens.push(token);
            events.push(Event::Token { token, score });
            is_stopped = stops.contains(&token);
        }
        if is_stopped || self.generated() == self.job.max_tokens {
            events.push(Event::End(if is_stopped { Finish::Stop } else { Finish::Length }));
            self.has_ended = true;
        }
        events
    }

    fn prompt_scores(&self) -> Vec<Score> {
        let Some(top_count) = self.job.request.prompt_scores else { return Vec::new() };
        // An earlier job may have asked for more of the likeliest tokens.
        let trimmed = |score: &Score| Score {
            logprob: score.logprob,
            top: score.top.iter().take(top_count).copied().collect(),
        };
        self.slot.scores.iter().map(trimmed).collect()
    }

    /// Starts again after a failed pass that had `length` of its tokens, to take them alone.
    pub fn retry_alone(&mut self, runner: &Runner, length: usize) -> Result<()> {
        self.alone_until = self.position() + length;
        self.slot.restart(runner, &self.job)
    }

    /// Ends after a pass has failed that had only its own tokens.
    pub fn give_up(&mut self, runner: &Runner) -> Result<()> {
        self.has_ended = true;
        self.slot.restart(runner, &self.job)
    }
}
