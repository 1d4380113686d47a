//! OpenAI's completions over HTTP.
//!
//! Three threads share the work. The *front* holds the connections, and turns JSON into requests
//! and events into text. The *worker* owns the runner and the scheduler. The caller's thread
//! watches both, and can end the server even while the worker waits for a rank that is lost.
//!
//! This crate is internal. The supported interface is the `tritpack` crate.
#![forbid(unsafe_code)]

mod access;
mod answer;
mod body;
mod failure;
mod front;
mod json;
mod logprobs;
mod memory;
mod model;
mod neutral;
mod prompts;
mod question;
mod queue;
mod reply;
mod routes;
mod transcript;
mod worker;

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tritpack_runtime::{Ranks, Runner, Sampling, Scheduler};
use tritpack_ternary::{Code, Error, Progress, Result};
use tritpack_text::Tokenizer;

pub use self::access::{KEY_VARIABLE, Key, Listener};
use self::front::Front;
use self::memory::{MAX_WORD_BYTES, Sizes};
use self::model::{Model, unix_time};
use self::queue::{Command, RequestQueue};
use self::routes::Routes;

/// How long open requests may go on after a signal. Docker kills a process after ten seconds.
const GRACE: Duration = Duration::from_secs(5);

/// How long the ranks may be silent after a signal. `mpirun` kills them after one second.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(800);

/// How often the caller's thread looks for a signal or a lost rank.
const WATCH_STEP: Duration = Duration::from_millis(50);

/// A loaded model that is ready to be served.
pub struct Server {
    /// What answers call the model.
    pub name: String,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// How its tokens are chosen, as far as a request does not say.
    pub sampling: Sampling,
    /// Its weights.
    pub runner: Runner,
    /// The memory for its texts.
    pub scheduler: Scheduler,
    /// The processes that share it.
    pub ranks: Ranks,
    /// The most requests that run or wait. More are answered with 429.
    pub max_requests: usize,
    /// How long a client or a rank may stall.
    pub timeout: Duration,
}

impl Server {
    fn sizes(&self) -> Sizes {
        Sizes {
            slots: self.scheduler.slot_count(),
            context: self.scheduler.capacity().context,
            max_requests: self.max_requests,
            longest_token: self.tokenizer.longest_token(),
        }
    }

    /// The most memory that any mix of requests adds, apart from the activations of a pass.
    pub fn most_request_bytes(&self) -> u64 {
        self.sizes().most_bytes(&self.tokenizer) as u64
    }

    /// Serves until `progress` is cancelled, and returns how many requests it has taken. Every rank
    /// calls this, and only the first has a `listener`.
    pub fn run(self, listener: Option<Listener>, progress: &Progress) -> Result<u64> {
        let sizes = self.sizes();
        let Self { name, mut tokenizer, sampling, runner, scheduler, ranks, timeout, .. } = self;
        tokenizer.limit_words(MAX_WORD_BYTES);
        let (queue, inbox) = RequestQueue::new(sizes);
        let capacity = scheduler.capacity();
        let model = Model { name, tokenizer, capacity, sizes, sampling, loaded: unix_time() };
        let open = |Listener { socket, guard, .. }| {
            Front::open(socket, Routes::new(guard, model, queue.clone(), timeout))
        };
        let front = listener.map(open).transpose().map_err(Error::no_thread)?;
        let worker = thread::Builder::new().spawn({
            let ranks = ranks.clone();
            let queue = queue.clone();
            move || worker::work(runner, scheduler, &ranks, &queue, &inbox)
        });
        let worker = worker.map_err(Error::no_thread)?;

        let is_signalled = || progress.advance(0).is_err();
        let mut watch = Watch::new(&ranks, &worker);
        let watched = watch.wait(timeout, is_signalled);
        // A launcher leaves no time for grace, and a worker that has ended finishes nothing.
        let can_finish = ranks.count() == 1 && !worker.is_finished();
        if let Some(front) = front {
            front.close(if can_finish { GRACE } else { Duration::ZERO });
        }
        watched?;
        queue.send(Command::Stop);
        watch.wait(SHUTDOWN_TIMEOUT, || false)?;

        let stopper = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        if ranks.rank() == 0 && !is_signalled() {
            // A signal to the whole job reaches its ranks one after another.
            thread::sleep(SHUTDOWN_TIMEOUT / 2);
            if !is_signalled() {
                return Err(lost(format!("rank {stopper} was told to stop, and the job was not")));
            }
        }
        Ok(queue.taken())
    }
}

/// Tells a worker that is slow from one that waits for a lost rank.
struct Watch<'a> {
    ranks: &'a Ranks,
    worker: &'a JoinHandle<Result<usize>>,
    pulse: u64,
    last_beat: Instant,
}

impl<'a> Watch<'a> {
    fn new(ranks: &'a Ranks, worker: &'a JoinHandle<Result<usize>>) -> Self {
        Self { ranks, worker, pulse: ranks.pulse(), last_beat: Instant::now() }
    }

    /// Waits until the worker ends or `is_over`. It fails if the ranks are silent for `timeout`.
    fn wait(&mut self, timeout: Duration, is_over: impl Fn() -> bool) -> Result<()> {
        while !self.worker.is_finished() && !is_over() {
            let pulse = self.ranks.pulse();
            if pulse != self.pulse || self.ranks.count() == 1 {
                self.pulse = pulse;
                self.last_beat = Instant::now();
            }
            let silence = self.last_beat.elapsed();
            if silence > timeout {
                let seconds = silence.as_secs_f64();
                return Err(lost(format!("another rank has not answered for {seconds:.1} s")));
            }
            thread::sleep(WATCH_STEP);
        }
        Ok(())
    }
}

fn lost(message: String) -> Error {
    let hint = "check the nodes and the network, and start the job again";
    Error::fault(Code::RankLost, message, hint)
}
