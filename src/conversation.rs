//! A chat that keeps what the model has computed from one turn to the next.

use serde::Serialize;
use tritpack_runtime::{Event, Runner, Sampling, Scheduler, Size};
use tritpack_ternary::Code;
use tritpack_text::Tokenizer;

use crate::decode::Opened;
use crate::draft::Draft;
use crate::generate::Task;
use crate::{Chat, Context, Delta, GenerateOptions, Generation, Progress, Result};

/// One answer.
#[derive(Serialize)]
pub(crate) struct Turn {
    #[serde(flatten)]
    pub generation: Generation,
    /// The tokens of its prompt that earlier turns had computed.
    reused_token_count: usize,
}

pub(crate) struct Conversation {
    runner: Runner,
    scheduler: Scheduler,
    tokenizer: Tokenizer,
    options: GenerateOptions,
    model_sampling: Option<Sampling>,
    /// The chat before its first question.
    opening: Chat,
    /// A template may rewrite earlier turns, so it is given all of them each time, and the scheduler
    /// finds out how much has stayed the same.
    chat: Chat,
    /// The seed of the next answer.
    seed: u64,
}

fn task_of(chat: &Chat, tokenizer: &Tokenizer, context: usize) -> Result<Task> {
    let remedy = "write the prompt in the model's own form, and give it to `tritpack run`";
    let prepared = chat.prepare(tokenizer, context).map_err(|error| match error.id() {
        Code::NoChatTemplate => error.with_hint(remedy),
        _ => error,
    });
    prepared.map(Task::from)
}

impl Conversation {
    /// Loads a model for a conversation of up to `length` tokens.
    pub fn start(
        opened: Opened,
        length: usize,
        opening: Chat,
        options: GenerateOptions,
        context: &Context,
    ) -> Result<Self> {
        // A template that is missing, or refuses the opening, is found before the long wait.
        task_of(&opening.clone().user("Hello"), &opened.tokenizer, usize::MAX)?;
        let runner = opened.load_engine(context)?;
        let model_sampling = crate::sampling::of_model(&opened.model);
        let tokenizer = opened.tokenizer;
        let size = Size::new(1, length);
        let scheduler = Scheduler::new(&runner, size, tokenizer.stops())?;
        let (seed, chat) = (options.draw_seed(), opening.clone());
        Ok(Self { runner, scheduler, tokenizer, options, model_sampling, opening, chat, seed })
    }

    /// Forgets all turns.
    pub fn clear(&mut self) {
        self.chat = self.opening.clone();
    }

    /// Answers `question`, until the answer ends, `on_delta` returns false or `is_stopped`. The
    /// conversation goes on from as much as was said.
    pub fn answer(
        &mut self,
        question: &str,
        mut on_delta: impl FnMut(Delta) -> bool,
        is_stopped: impl Fn() -> bool,
    ) -> Result<Turn> {
        let Self { runner, scheduler, tokenizer, .. } = self;
        let asked = self.chat.clone().user(question);
        let task = task_of(&asked, tokenizer, scheduler.capacity().context)?;
        let request = self.options.request(&task, self.model_sampling.as_ref(), self.seed);
        scheduler.cancel(|_| true);
        scheduler.submit(runner, 0, request)?;
        self.seed = self.seed.wrapping_add(1);

        let mut draft = Draft::new(tokenizer, task);
        let mut reused_token_count = 0;
        let mut is_wanted = true;
        while is_wanted && !scheduler.is_idle() && !is_stopped() {
            for (_, event) in scheduler.step(runner, &Progress::default())? {
                if let Event::Prompt { reused, .. } = event {
                    reused_token_count = reused;
                }
                is_wanted &= draft.take(event, &mut on_delta)?;
            }
        }
        let generation = draft.finish(on_delta);
        self.chat = asked.answer(&generation);
        Ok(Turn { generation, reused_token_count })
    }
}
