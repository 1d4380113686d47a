//! Continues many prompts at once, over one copy of the weights.
//!
//! A request is one or more *jobs*, each of which continues one prompt. A job waits for one of a
//! fixed number of *slots*, takes over whatever start of its prompt some slot still holds, and then
//! *runs*: it adds a piece to every pass until it ends, while other jobs come and go.
//!
//! Nothing here reads a clock or does I/O. So ranks that make the same calls make the same passes.

mod admission;
mod constraint;
mod job;
mod pass;
mod pieces;
mod request;
mod run;
mod slot;
mod snapshots;

use std::collections::VecDeque;
use std::sync::Arc;

use crate::Runner;
use tritpack_ternary::{Error, Progress, Result};
use tritpack_text::Grammars;

use self::admission::Admission;
use self::constraint::Masker;
use self::job::Job;
use self::pass::{Outcome, Pass};
pub use self::request::{Capacity, Choice, Event, Finish, Prompt, Request};
use self::run::Run;
use self::slot::Slot;
use self::snapshots::Snapshots;

/// How much a scheduler holds, which fixes its memory.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    /// The texts that are computed at once.
    pub slots: usize,
    /// The most tokens of each.
    pub context: usize,
    /// The copies of recurrent state, for models that have any.
    pub snapshots: usize,
}

impl Size {
    /// The usual number of snapshots is two for each slot, and four for the first, which is the
    /// most that one prompt takes of its own accord.
    pub fn new(slots: usize, context: usize) -> Self {
        Self { slots, context, snapshots: slots.saturating_add(1).saturating_mul(2) }
    }
}

/// The texts in progress. Every call must be given the runner that it was made with.
pub struct Scheduler {
    capacity: Capacity,
    stops: Vec<u32>,
    admission: Admission,
    runs: Vec<Run>,
    /// The passes whose answers have not been taken, the oldest first.
    in_flight: VecDeque<Pass>,
    masker: Option<Masker>,
}

impl Scheduler {
    /// Makes room for texts, which end at any of the `stops`.
    pub fn new(runner: &Runner, size: Size, stops: &[u32]) -> Result<Self> {
        if size.slots > runner.batch_size() {
            let message = format!("{} texts at once do not fit one batch", size.slots);
            return Err(Error::usage(message, format!("use at most {}", runner.batch_size())));
        }
        let slots = (0..size.slots).map(|_| Slot::new(runner, size.context));
        let slots = slots.collect::<Result<_>>()?;
        Ok(Self {
            capacity: Capacity {
                context: size.context,
                vocabulary: runner.architecture().settings.vocabulary,
            },
            stops: stops.to_vec(),
            admission: Admission::new(slots, Snapshots::new(runner, size.snapshots)?),
            runs: Vec::new(),
            in_flight: VecDeque::new(),
            masker: None,
        })
    }

    /// Lets it take requests that have a grammar.
    #[must_use]
    pub fn with_grammars(self, grammars: Arc<Grammars>) -> Self {
        Self { masker: Some(Masker::new(grammars, self.slot_count())), ..self }
    }

    /// The texts that it computes at once.
    pub fn slot_count(&self) -> usize {
        self.admission.free.len() + self.runs.len()
    }

    /// What it can take.
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// The memory of its slots and snapshots on this rank.
    pub fn bytes(&self) -> u64 {
        let slots = self.admission.free.iter().chain(self.runs.iter().map(|run| &run.slot));
        slots.map(|slot| slot.sequence.bytes()).sum::<u64>() + self.admission.snapshots.bytes()
    }

    /// Has the system hand over all that memory now, rather than page by page as texts grow. It is
    /// for a scheduler that has not been used yet.
    pub fn claim_memory(&mut self, runner: &Runner) -> Result<()> {
        let Admission { free, snapshots, .. } = &mut self.admission;
        free.iter_mut().try_for_each(|slot| runner.claim_memory(&mut slot.sequence))?;
        snapshots.claim_memory(runner, &free[0])
    }

    /// Whether no job waits or runs.
    pub fn is_idle(&self) -> bool {
        self.runs.is_empty() && self.in_flight.is_empty() && self.admission.waiting.is_empty()
    }

    /// Queues a request, whose events will carry `number`.
    pub fn submit(&mut self, runner: &Runner, number: u64, request: Request) -> Result<()> {
        assert!(request.grammar.is_none() || self.masker.is_some(), "a grammar needs tokens");
        request.sampling.check()?;
        request
            .sampling
            .biases
            .iter()
            .try_for_each(|&(token, _)| self.capacity.check_token(token))?;
        request.prompts.iter().try_for_each(|prompt| self.capacity.check_prompt(&prompt.tokens))?;
        let request = Arc::new(request);
        for index in 0..request.choice_count() {
            let choice = Choice { request: number, index };
            let job = Job::new(choice, request.clone(), self.capacity.context, runner);
            self.admission.waiting.push_back(job);
        }
        Ok(())
    }

    /// Drops the jobs that are no longer wanted, without a further event.
    pub fn cancel(&mut self, is_unwanted: impl Fn(Choice) -> bool) {
        self.admission.waiting.retain(|job| !is_unwanted(job.choice));
        self.forget(&is_unwanted);
        self.release(|run| is_unwanted(run.job.choice));
    }

    fn forget(&mut self, is_void: impl Fn(Choice) -> bool) {
        self.in_flight.iter_mut().for_each(|pass| pass.forget(&is_void));
    }

    fn release(&mut self, is_over: impl Fn(&Run) -> bool) {
        let over = self.runs.extract_if(.., |run| is_over(run));
        self.admission.free.extend(over.map(|run| run.slot));
    }

    /// Begins one pass over the weights, if there is work. Unless ranks have room for a further pass,
    /// it then ends the oldest, and tells what came of that.
    ///
    /// A text that the model cannot compute fails alone. After any other error but an
    /// interruption, the scheduler is of no more use.
    pub fn step(
        &mut self,
        runner: &mut Runner,
        progress: &Progress,
    ) -> Result<Vec<(Choice, Event)>> {
        self.admission.admit(&mut self.runs, runner)?;
        self.runs.iter_mut().try_for_each(|run| run.follow_rope_class(runner))?;
        let (batch_size, depth) = (runner.batch_size(), runner.depth());
        let piece = runner.piece_length(self.prompt_tokens());
        let lengths = pieces::lengths(&self.runs, batch_size, piece, depth);
        let tokens = lengths.iter().sum::<usize>();
        if tokens > 0 {
            progress.advance(tokens as u64)?;
            let pass = Pass::submit(runner, &mut self.runs, lengths, self.masker.as_mut())?;
            self.in_flight.push_back(pass);
            let is_generating = self.runs.iter().any(Run::is_generating);
            if self.in_flight.len() < if is_generating { depth } else { runner.prompt_depth() } {
                return Ok(Vec::new());
            }
        }
        let Some(pass) = self.in_flight.pop_front() else { return Ok(Vec::new()) };
        let Outcome { events, restarted } = pass.finish(runner, &mut self.runs, &self.stops)?;
        self.forget(|choice| restarted.contains(&choice));
        self.release(Run::has_ended);
        Ok(events)
    }

    /// The length of the prompts that are being taken, and of the next that wait.
    fn prompt_tokens(&self) -> usize {
        const MOST_WAITING: usize = 256;
        let waiting =
            self.admission.waiting.iter().take(MOST_WAITING).map(|job| job.prompt().len());
        let running = self.runs.iter().filter(|run| !run.is_generating());
        waiting.chain(running.map(Run::new_prompt_tokens)).sum()
    }
}
