//! A chat that keeps what the model has computed from one turn to the next.

use serde::Serialize;
use tritpack_runtime::Runner;
use tritpack_runtime::{Event, Scheduler, Size};
use tritpack_text::{Message, Tokenizer};

use crate::decode::Opened;
use crate::generate::Draft;
use crate::{Context, GenerateOptions, Generation, Progress, Result};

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
    system: Option<String>,
    /// Each question with its answer.
    history: Vec<[String; 2]>,
    /// The seed of the next answer.
    seed: u64,
}

/// The prompt for an answer to `question`. A template may rewrite earlier turns, so it is given all
/// of them each time, and the scheduler finds out how much has stayed the same.
fn render(
    tokenizer: &Tokenizer,
    system: Option<&str>,
    history: &[[String; 2]],
    question: &str,
) -> Result<String> {
    let mut messages = Vec::from_iter(system.map(|content| Message { role: "system", content }));
    for [question, answer] in history {
        messages.push(Message { role: "user", content: question });
        messages.push(Message { role: "assistant", content: answer });
    }
    messages.push(Message { role: "user", content: question });
    let remedy = "write the prompt in the model's own form, and give it to `tritpack run`";
    tokenizer.render_conversation(&messages).map_err(|error| error.with_hint(remedy))
}

impl Conversation {
    /// Loads a model for a conversation of up to `length` tokens.
    pub fn start(
        opened: Opened,
        length: usize,
        system: Option<String>,
        options: GenerateOptions,
        context: &Context,
    ) -> Result<Self> {
        // A template that is missing, or takes no system message, is found before the long wait.
        render(&opened.tokenizer, system.as_deref(), &[], "Hello")?;
        let runner = opened.load_engine(context)?;
        let tokenizer = opened.tokenizer;
        let size = Size::new(1, length);
        let scheduler = Scheduler::new(&runner, size, tokenizer.stops(), &context.ranks)?;
        let seed = options.draw_seed();
        Ok(Self { runner, scheduler, tokenizer, options, system, history: Vec::new(), seed })
    }

    /// Forgets all turns.
    pub fn clear(&mut self) {
        self.history.clear();
    }

    /// Answers `question`, until the answer ends, `on_text` returns false or `is_stopped`. The
    /// conversation goes on from as much as was said.
    pub fn answer(
        &mut self,
        question: &str,
        mut on_text: impl FnMut(&str) -> bool,
        is_stopped: impl Fn() -> bool,
    ) -> Result<Turn> {
        let Self { runner, scheduler, tokenizer, .. } = self;
        let text = render(tokenizer, self.system.as_deref(), &self.history, question)?;
        let prompt = tokenizer.encode_bare_within(&text, scheduler.capacity().context)?;
        scheduler.cancel(|_| true);
        scheduler.submit(runner, 0, self.options.request(&[&prompt], self.seed))?;
        self.seed = self.seed.wrapping_add(1);

        let mut draft = Draft::new(tokenizer, &prompt);
        let mut reused_token_count = 0;
        let mut is_wanted = true;
        while is_wanted && !scheduler.is_idle() && !is_stopped() {
            for (_, event) in scheduler.step(runner, &Progress::default())? {
                if let Event::Prompt { reused, .. } = event {
                    reused_token_count = reused;
                }
                is_wanted &= draft.take(event, &mut on_text)?;
            }
        }
        let generation = draft.finish(on_text)?;
        self.history.push([question.to_owned(), generation.text.clone()]);
        Ok(Turn { generation, reused_token_count })
    }
}
