//! How well a model predicts a long text, which it takes in windows.

use tritpack_ternary::{Code, Error, Result};

use crate::{Decoder, Event, Prompt, Request, Sampling, Scheduler, Size};

/// Cuts `tokens` into texts of at most `length`. If they begin with `bos`, so does each text.
pub fn windows(tokens: &[u32], bos: Option<u32>, length: usize) -> Vec<Vec<u32>> {
    let start =
        if tokens.len() > 1 && length > 1 && bos == Some(tokens[0]) { &tokens[..1] } else { &[] };
    tokens[start.len()..].chunks(length - start.len()).map(|text| [start, text].concat()).collect()
}

/// The most windows in a pass. A recurrent model keeps a state for each, however short it is.
const MOST_WINDOWS: usize = 8;

/// The perplexity of `tokens` in windows of `context`, and the number that were predicted: all but
/// the first of each window.
pub fn perplexity(
    decoder: &mut Decoder,
    tokens: &[u32],
    bos: Option<u32>,
    context: usize,
) -> Result<(f64, usize)> {
    if tokens.len().min(context) < 2 {
        let message = "perplexity needs a token to predict and one before it";
        return Err(Error::refused(Code::EmptyText, message, "give a longer text or --context"));
    }
    let windows = windows(tokens, bos, context);
    let (runner, progress) = decoder.parts();
    let context = windows[0].len();
    // With passes in flight, one more window begins while the oldest ends.
    let (depth, batch_size) = (runner.depth(), runner.batch_size());
    let in_flight = match depth {
        1 => batch_size / context,
        _ => (runner.prompt_depth() * runner.piece_length(tokens.len())).div_ceil(context) + 1,
    };
    let slots = in_flight.clamp(1, MOST_WINDOWS * depth).min(windows.len()).min(batch_size);
    // They are added up in their own order, whichever ends first.
    let mut surprises = vec![0.0; windows.len()];
    let mut scheduler = Scheduler::new(runner, Size { slots, context, snapshots: 0 }, &[])?;
    let prompts = windows.into_iter().map(|tokens| Prompt { tokens, max_tokens: 0 }).collect();
    let request = Request {
        prompt_scores: Some(0),
        reuses_prefixes: false,
        ..Request::new(prompts, Sampling::default(), 0)
    };
    scheduler.submit(runner, 0, request)?;

    let mut count = 0;
    while !scheduler.is_idle() {
        for (choice, event) in scheduler.step(runner, progress)? {
            match event {
                Event::Prompt { scores, .. } => {
                    surprises[choice.index] -=
                        scores.iter().map(|score| f64::from(score.logprob)).sum::<f64>();
                    count += scores.len();
                }
                Event::Failed(error) => return Err(error),
                Event::Token { .. } | Event::End(_) => {}
            }
        }
    }
    Ok(((surprises.iter().sum::<f64>() / count as f64).exp(), count))
}
