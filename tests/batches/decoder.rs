//! Several texts and log-probabilities, through the supported interface.

use tritpack::{Context, DecodeOptions, Decoder, GenerateOptions, Source};

use super::FAMILIES;
use crate::support::{expected_logprobs, expected_tokens, testdata};

fn decoder(model: &str) -> Decoder {
    let source = Source::new(testdata(model));
    Decoder::load(&source, &DecodeOptions::default(), &Context::default()).unwrap()
}

#[test]
fn log_probabilities_are_those_of_transformers() {
    for model in FAMILIES {
        let mut decoder = decoder(model);
        let tokens = expected_tokens(model);
        let found = decoder.logprobs(&tokens).unwrap();
        let truth = expected_logprobs(model);
        assert_eq!(found.len(), truth.len());
        // Int8 activations move a log-probability by a few hundredths.
        let gaps = found.iter().zip(&truth).map(|(&found, truth)| (f64::from(found) - truth).abs());
        assert!(gaps.sum::<f64>() / (truth.len() as f64) < 0.05, "{model}");

        let many = decoder.logprobs_many(&[&tokens[..30], &tokens, &tokens[..1]]).unwrap();
        assert_eq!(many, [&found[..29], &found, &[]], "{model}");
    }
}

#[test]
fn many_prompts_get_what_each_gets_alone_with_the_log_probabilities_of_their_tokens() {
    let mut decoder = decoder("bitnet");
    let tokens = expected_tokens("bitnet");
    let prompts: Vec<&[u32]> = (1..12).map(|count| &tokens[..5 * count]).collect();
    let options = GenerateOptions::default().max_tokens(9).temperature(1.0).top_k(20).seed(4);
    let options = options.logprobs(true);
    let together = decoder.generate_many(&prompts, &options).unwrap();
    assert_eq!(together.len(), prompts.len());
    for (prompt, found) in prompts.into_iter().zip(together) {
        let alone = decoder.generate(prompt, &options, |_| true).unwrap();
        assert_eq!((&found.text, &found.token_ids), (&alone.text, &alone.token_ids));
        let whole = decoder.logprobs(&[prompt, &found.token_ids].concat()).unwrap();
        assert_eq!(found.logprobs, whole[prompt.len() - 1..]);
    }
    let error = decoder.generate_many(&[&tokens[..], &[]], &options).unwrap_err();
    assert_eq!(error.code(), "empty_text");
}

#[test]
fn sequences_advance_together_to_the_logits_that_each_has_alone() {
    let mut decoder = decoder("qwen2");
    let vocabulary = decoder.vocabulary_size();
    // Together they are longer than a batch.
    let [a, b] = [3, 7].map(|step| (0..200).map(|i| i * step % 500).collect::<Vec<u32>>());
    let mut row =
        |text: &[u32]| decoder.logits(text).unwrap().split_off((text.len() - 1) * vocabulary);
    let alone = [row(&a[..199]), row(&b[..150]), row(&b), row(&a)].concat();

    let mut first = decoder.sequence(200).unwrap();
    let mut second = decoder.sequence(200).unwrap();
    let mut found =
        decoder.advance(&mut [(&mut first, &a[..199]), (&mut second, &b[..150])]).unwrap();
    let bad: [(&[u32], &str); 3] =
        [(&[], "empty_text"), (&[512], "usage"), (&[1, 2], "context_exceeded")];
    for (tokens, code) in bad {
        let error = decoder.advance(&mut [(&mut second, &[1]), (&mut first, tokens)]).unwrap_err();
        assert_eq!(error.code(), code);
    }
    assert!(self::decoder("bitnet").advance(&mut [(&mut first, &[1])]).is_err());
    found
        .extend(decoder.advance(&mut [(&mut second, &b[150..]), (&mut first, &a[199..])]).unwrap());
    assert!(found == alone);
}
