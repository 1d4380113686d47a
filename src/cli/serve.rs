//! `tritpack serve`.

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::time::Duration;

use bytesize::ByteSize;
use serde_json::json;
use tritpack_kernels::Arena;
use tritpack_runtime::{Runner, Sampling, Scheduler, Size, Task};
use tritpack_serve::{KEY_VARIABLE, Key, Listener, Server};
use tritpack_ternary::Model;

use super::console::{Console, Outcome, note};
use super::decoding::{Decoding, DeviceName, Subject};
use crate::decode::Opened;
use crate::{Context, Error, ErrorKind, Result};

const SMALLER: &str = "lower --parallel or --context";

/// The tokens of a prompt and of its answer, for which ranks choose how to divide the model.
const USUAL_REQUEST: [usize; 2] = [256, 256];

/// Answer OpenAI's completions and chat completions over HTTP
#[derive(clap::Args)]
#[command(after_help = "\
If TRITPACK_API_KEY is set, clients must send that key. Ctrl-C or SIGTERM stops the server.

Examples:
  tritpack serve model.gguf
  curl localhost:8080/v1/completions -d '{\"prompt\": \"In the beginning\", \"max_tokens\": 32}'
  TRITPACK_API_KEY=secret mpirun -n 4 tritpack serve model.gguf --host 0.0.0.0")]
pub(super) struct Arguments {
    #[command(flatten)]
    subject: Subject,
    /// The address to listen on; any but loopback needs a key, or --no-key
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 is any that is free
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Serve other machines even though there is no key
    #[arg(long)]
    no_key: bool,
    /// The texts that are computed at once
    #[arg(long, value_name = "N", default_value = "8")]
    parallel: NonZeroU16,
    /// The most tokens of a prompt and its answer [default: 4096, or the model's if that is less]
    #[arg(long, value_name = "TOKENS")]
    context: Option<NonZeroUsize>,
    /// The further requests that may wait; more are answered with 429
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue: u16,
    /// How long a client or a rank may stall before it is given up
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    timeout: NonZeroU32,
    #[command(flatten)]
    decoding: Decoding,
}

impl Arguments {
    pub fn run(self, context: &Context, console: &Console) -> Result<Outcome> {
        let ranks = &context.ranks;
        // A port that is taken is found before the long wait. Clients that come early wait too.
        let bind = || Listener::bind(&self.host, self.port, self.key());
        let listener = (ranks.rank() == 0).then(bind).transpose()?;
        let mut opened = Opened::new(&self.subject.source(), &self.decoding.options(), context)?;
        let slots = usize::from(self.parallel.get());
        let size = Size::new(slots, opened.context_length(self.context)?);
        ranks.agree("options", format!("--parallel {slots} --context {}", size.context))?;

        let [prompt, answer] = USUAL_REQUEST;
        opened.settings.task =
            Task { context: size.context, ..Task::generating(slots, prompt, answer) };
        opened.tokenizer.prepare()?;
        let runner = opened.load_engine(context)?;
        let Opened { model, tokenizer, .. } = opened;
        let scheduler = Scheduler::new(&runner, size, tokenizer.stops()).map_err(advise)?;
        let mut scheduler = scheduler.with_grammars(tokenizer.grammars().clone());
        let texts =
            format!("{slots} texts of {} tokens take {}", size.context, shown(scheduler.bytes()));
        if self.decoding.device == DeviceName::Cpu {
            // Only asked for as one block does a total that the system cannot back fail at once.
            let whole = Arena::default().take(scheduler.bytes() as usize).map(drop);
            whole.map_err(|error| advise(error.at(&texts)))?;
            scheduler.claim_memory(&runner).map_err(advise)?;
        }
        // Loading takes each rank its own time, which must not count as a stall.
        ranks.meet();

        console.settle(&model.warnings);
        super::launch::note_division(ranks);
        let url = listener.as_ref().map(|listener| format!("http://{}", listener.address()));
        let pass_bytes = most_pass_bytes(&model, &runner, size.context, context.thread_count());
        let openai_default = Sampling { temperature: 1.0, ..Sampling::default() };
        let server = Server {
            sampling: crate::sampling::of_model(&model).unwrap_or(openai_default),
            name: model.name,
            tokenizer,
            runner,
            scheduler,
            ranks: ranks.clone(),
            max_requests: slots + usize::from(self.queue),
            timeout: Duration::from_secs(self.timeout.get().into()),
        };
        if let Some(url) = &url {
            let more = pass_bytes + server.most_request_bytes();
            let memory = match memory_stats::memory_stats().map(|own| own.physical_mem as u64) {
                Some(held) => format!(
                    "the server holds {}, and never more than {}",
                    shown(held),
                    shown(held + more)
                ),
                None => format!("requests add at most {}", shown(more)),
            };
            note("ready", &format!("{texts}; {memory}; listening on {url}"));
        }
        let request_count = server.run(listener, &context.progress)?;
        let report =
            json!({ "url": url, "request_count": request_count, "warnings": model.warnings });
        Ok(Outcome::new(&report, ""))
    }

    fn key(&self) -> Key {
        match std::env::var_os(KEY_VARIABLE).filter(|key| !key.is_empty()) {
            Some(key) => Key::Secret(key.to_string_lossy().into_owned()),
            None if self.no_key => Key::Waived,
            None => Key::Missing,
        }
    }
}

fn shown(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// An upper estimate of the activations of a full batch, which are allocated when one first comes.
fn most_pass_bytes(model: &Model, runner: &Runner, context: usize, threads: usize) -> u64 {
    /// The buffers that have a row for each token, counted in rows of the widest input.
    const WIDEST_ROWS: usize = 12;
    /// The rows of attention's weights that a thread has at once.
    const ATTENTION_ROWS: usize = 256;
    let architecture = runner.architecture();
    let routings = architecture.layers.iter().filter_map(|layer| layer.feed_forward.routing());
    let experts = routings.map(|routing| routing.used).max().unwrap_or(1);
    let widest = model.tensors.iter().map(|tensor| tensor.shape.columns()).max().unwrap_or(0);
    let row = (WIDEST_ROWS + 3 * experts) * widest;
    let vocabulary = architecture.settings.vocabulary;
    let logits = (runner.logit_rows() + 4 * threads) * vocabulary;
    (size_of::<f32>() * (runner.batch_size() * row + logits + threads * ATTENTION_ROWS * context))
        as u64
}

/// The only fault in making room for the texts is a lack of memory.
fn advise(error: Error) -> Error {
    if error.kind() == ErrorKind::Fault { error.with_hint(SMALLER) } else { error }
}
