//! Makes every check that can be made, from the file's bytes to its predictions.

use tritpack_packer::Gguf;
use tritpack_runtime::{Decoder, Ranks, quick_digest};
use tritpack_ternary::{Code, Error, Model, Progress, Result, Warning};
use tritpack_text::Tokenizer;

use crate::checks::logits::Changed;
use crate::checks::noise::Noise;
use crate::checks::weights::{damage, is_damage};
use crate::checks::{
    self, decoding, framework, logits, mmproj, records, sampling, settings, weights,
};
use crate::report::{Check, Status, Verification};
use crate::request::{Request, Rounded, Source};
use crate::text;

/// Verifies `file`, which holds `model`, alone or against its `source`. A file that is wrong gives a
/// report that says so. Only input that cannot be used at all is an error.
pub fn verify(
    file: &Gguf,
    model: Result<Model>,
    source: Option<&mut Source>,
    request: &Request,
    progress: &Progress,
) -> Result<Verification> {
    let ranks = &request.settings.ranks;
    let has_source = source.is_some();
    let mut verifier = Verifier { request, ranks, progress, report: Verification::default() };
    if let Some(source) = &source {
        verifier.report.warnings.extend_from_slice(&source.original.warnings);
    }
    let obstacle = verifier.run(file, model, source)?;
    Ok(verifier.finish(has_source, file.is_weights_only() || file.is_mmproj(), obstacle))
}

struct Verifier<'a> {
    request: &'a Request<'a>,
    ranks: &'a Ranks,
    progress: &'a Progress,
    report: Verification,
}

/// Why the checks that are left could not be made.
type Obstacle = Option<String>;

impl Verifier<'_> {
    fn record(&mut self, check: Check) {
        self.report.checks.push(check);
    }

    fn run(
        &mut self,
        file: &Gguf,
        model: Result<Model>,
        source: Option<&mut Source>,
    ) -> Result<Obstacle> {
        self.agree(file, source.as_deref())?;
        self.record(records::digests(file, self.ranks, self.progress)?);
        let model = match model {
            Ok(model) => model,
            Err(error)
                if matches!(error.id(), Code::UnsupportedType | Code::UnsupportedVersion) =>
            {
                return Err(error);
            }
            Err(error) => {
                self.record(records::metadata(file, None, source.is_some()));
                self.record(Check::failed("structure", damage(error)?));
                return Ok(Some("the file holds no model".to_owned()));
            }
        };
        self.report.warnings.extend_from_slice(&model.warnings);
        self.report.warnings.extend(tritpack_packer::rotation_warning(&model));
        self.record(records::metadata(file, Some(&model), source.is_some()));

        let changed = source.as_deref().map(|source| Changed::new(source, &model, self.progress));
        let changed = changed.transpose()?;
        self.report.warnings.extend(changed.iter().flat_map(|changed| changed.warnings.clone()));
        let changed_model = changed.as_ref().map(|changed| &changed.model);
        // Building a large tokenizer takes one thread a while, which the weights can fill.
        let (reading, tokenizer) = rayon::join(
            || weights::check(file, &model, changed_model, self.ranks, self.progress),
            || Tokenizer::new(&model).and_then(|own| own.prepare().map(|()| own)),
        );
        let reading = reading?;
        self.record(reading.structure);
        if let Some(expected) = self.request.gates.fingerprint.filter(|_| reading.is_readable) {
            self.record(checks::fingerprint::check(&model, expected, self.ranks, self.progress)?);
        }
        if file.is_weights_only() {
            self.report.checks.extend(reading.weights);
            return Ok(Some("the file has weights alone".to_owned()));
        }
        if file.is_mmproj() {
            let keys = source.map(|source| settings::hyperparameters(&model, &source.original));
            self.report.checks.extend(keys.transpose()?.into_iter().chain(reading.weights));
            return Ok(Some("the file has a vision tower alone".to_owned()));
        }
        self.record(settings::tokenizer(&tokenizer));
        if let Some(source) = &source {
            match settings::against(
                &model,
                source.ternary(),
                self.request.text.unwrap_or(text::BUILT_IN),
            ) {
                Ok(checks) => self.report.checks.extend(checks),
                // Rope's divisors are a tensor, and may be the one that cannot be read.
                Err(_) if !reading.is_readable => {}
                Err(error) => return Err(error),
            }
        }
        self.report.checks.extend(reading.weights);
        if let Some(path) = self.request.mmproj {
            let source = source.as_deref().map(|source| &source.original);
            self.record(mmproj::check(path, &model, source, self.request, self.progress)?);
        }
        if !reading.is_readable {
            return Ok(Some("a tensor cannot be read".to_owned()));
        }

        if let Some(Rounded { rule, trials: Some(trials), .. }) =
            source.as_ref().and_then(|own| own.rounded.as_ref())
        {
            self.report.checks.extend(trials.check(*rule));
        }
        if let Err(error) = model.check_decodable() {
            return self.not_decoded(error).map(Some);
        }
        let tokenizer = match tokenizer {
            Ok(tokenizer) => Some(tokenizer),
            Err(error) => {
                let reason = self.not_decoded(error)?;
                self.record(Check::skipped("decode", reason));
                None
            }
        };
        match self.decode(&model, tokenizer, source.zip(changed.as_ref())) {
            // What is read has been read before, so the fault is in what the model computes.
            Err(error) if matches!(error.id(), Code::NonFinite | Code::ActivationOverflow) => {
                self.report.checks.retain(|check| check.name != "decode");
                self.record(Check::failed("decode", error));
                Ok(Some("the model cannot be decoded".to_owned()))
            }
            outcome => outcome,
        }
    }

    /// Has the ranks confirm that they were given one file and one source.
    fn agree(&self, file: &Gguf, source: Option<&Source>) -> Result<()> {
        if self.ranks.count() == 1 {
            return Ok(());
        }
        let digests = file.stored().iter().filter_map(|tensor| tensor.digest);
        let digest = digests.fold(0, |all: u64, one| all.rotate_left(5) ^ one);
        self.ranks
            .agree("model digest", format!("{digest:016x} over {} tensors", file.stored().len()))?;
        let source = source.map(|source| quick_digest(&source.original)).transpose()?;
        self.ranks.agree("source", source.unwrap_or_default())
    }

    /// Warns of a model that is beyond us, and gives the reason. A server's is then beyond us too.
    fn not_decoded(&mut self, error: Error) -> Result<String> {
        if is_damage(&error) {
            return Ok(error.to_string());
        }
        if self.request.server.is_some() {
            return Err(error);
        }
        let message = format!("no text was decoded: {error}");
        self.report.warnings.push(Warning::new(Code::NotDecoded, message));
        Ok(error.to_string())
    }

    /// The checks that need the engine. It takes nearly all the memory, so the tokenizer goes once it
    /// has spelled the sample, and the `layers` check's reference starts after the engine has gone.
    fn decode(
        &mut self,
        model: &Model,
        tokenizer: Option<Tokenizer>,
        source: Option<(&mut Source, &Changed)>,
    ) -> Result<Obstacle> {
        let Self { request, ranks, progress, .. } = *self;
        let architecture = model.architecture()?;
        let context = architecture.settings.context;
        let windows = match &tokenizer {
            Some(tokenizer) => text::tokenize(request.text, tokenizer, context)?,
            None => vec![text::arbitrary(architecture)],
        };
        ranks.agree_on_tokens(&windows.concat())?;
        let prompt = tokenizer.as_ref().map(|own| text::prompt(own, context)).transpose()?;

        let mut decoder = Decoder::load(model, request.settings, progress)?;
        self.report.warnings.extend(request.settings.warning());
        let mut sample = None;
        if let Some((prompt, tokenizer)) = prompt.as_ref().zip(tokenizer) {
            let stops = &model.vocabulary()?.stops;
            let (check, tokens) = decoding::sample(&mut decoder, prompt, stops, progress)?;
            self.record(check);
            sample =
                Some(tokenizer.decode(&tokens).split_whitespace().collect::<Vec<_>>().join(" "));
        }
        self.record(sampling::check(decoder.runner(), &windows[0])?);
        // `layers` is made last, and listed before the measures because it can name their cause.
        let place_of_layers = self.report.checks.len();
        let noise = Noise { model, rounding: decoder.runner().rounding().clone(), ranks, progress };
        self.measure(&mut decoder, source, &noise, &windows, prompt.is_some())?;
        if let Some(saved) = request.saved {
            self.record(framework::check(&mut decoder, &noise, saved, request.gates.max_kl)?);
        }
        if request.server.is_some() && prompt.is_some() {
            let warnings = &mut self.report.warnings;
            let check = server(&mut decoder, model, &windows[0], request, warnings, progress)?;
            self.record(check);
        }
        let layers = decoding::layers(decoder, model, &windows[0], request.settings, progress)?;
        self.report.checks.insert(place_of_layers, layers);
        self.report.sample = sample;
        Ok(None)
    }

    /// Reports what rounding and the requested changes cost. Only a real text has a perplexity.
    fn measure(
        &mut self,
        decoder: &mut Decoder,
        source: Option<(&mut Source, &Changed)>,
        noise: &Noise,
        windows: &[Vec<u32>],
        is_text: bool,
    ) -> Result<()> {
        let Self { request, ranks, progress, .. } = *self;
        let vocabulary = decoder.architecture().settings.vocabulary;
        let is_comparable = |changed: &Changed| {
            changed.model.check_decodable().is_ok()
                && changed
                    .model
                    .architecture()
                    .is_ok_and(|source| source.settings.vocabulary == vocabulary)
        };
        let source = source.filter(|(_, changed)| is_comparable(changed));
        let changed = source.as_ref().map(|&(_, changed)| changed);
        // The noise is measured on the file, so it would also explain how that differs from its source.
        let is_the_source = self.report.failure().is_none()
            && changed.is_some_and(|changed| changed.model.activations == noise.model.activations);
        let noise = Some(noise).filter(|_| is_the_source && request.gates.max_kl.is_none());
        let measures = logits::measure(decoder, source, noise, windows, ranks, progress)?;
        if let Some(changed) = changed {
            self.report.mean_kl = Some(measures.rounding.mean_kl());
            self.report.top1_agreement = Some(measures.rounding.top1_agreement());
            let mut checks = self.report.checks.iter();
            let is_wrong_rule =
                checks.any(|own| own.name == "rule" && own.status == Status::Failed);
            self.report.loss = measures.loss(changed, vocabulary, is_wrong_rule);
            let (check, large_kl) = measures.logits(request.gates.max_kl);
            self.record(check);
            let (check, large_loss) =
                logits::gate_loss(self.report.loss.as_ref(), request.gates.max_loss);
            self.report.checks.extend(check);
            self.report.warnings.extend(large_kl.into_iter().chain(large_loss));
        }
        if let Some(perplexity) = measures.surprise.perplexity().filter(|_| is_text) {
            self.report.perplexity = Some(perplexity);
            let limit = request.gates.max_perplexity;
            self.report.checks.extend(limit.map(|own| logits::gate_perplexity(perplexity, own)));
            let loss = self.report.loss.as_ref();
            self.report.warnings.extend(logits::near_chance(perplexity, vocabulary, loss));
        }
        Ok(())
    }

    /// Adds the checks that could not be made, and gives the verdict. One that the user asked for
    /// by an option fails, since its limit would otherwise pass any file.
    fn finish(self, has_source: bool, is_weights_only: bool, obstacle: Obstacle) -> Verification {
        let Self { request, mut report, .. } = self;
        let gates = request.gates;
        let is_missing = |name: &&str| report.checks.iter().all(|check| check.name != *name);
        let reason = |name: &str| match &obstacle {
            Some(obstacle) => obstacle.as_str(),
            None if matches!(name, "perplexity" | "server") => "the tokenizer is not understood",
            None if has_source => "the source cannot be decoded beside the file",
            None => "it needs the source: name that with --against",
        };
        let has_other_kl = request.saved.is_some() || request.server.is_some();
        let options = [
            ("logits", gates.max_kl.is_some() && !has_other_kl),
            ("loss", gates.max_loss.is_some()),
            ("perplexity", gates.max_perplexity.is_some()),
            ("fingerprint", gates.fingerprint.is_some()),
            ("framework", request.saved.is_some()),
            ("server", request.server.is_some()),
        ];
        let asked_for: Vec<&str> = options.iter().filter(|own| own.1).map(|own| own.0).collect();
        let of_source = ["hyperparameters", "vocabulary", "template", "weights", "logits"];
        let usual = ["tokenizer", "decode", "layers"].into_iter();
        let usual = usual.chain(of_source.into_iter().filter(|_| has_source));
        let usual = usual.filter(|&name| !is_weights_only || name == "weights");
        let skipped = usual.filter(|name| !asked_for.contains(name)).filter(is_missing);
        let skipped = skipped.map(|name| Check::skipped(name, reason(name)));
        let failed = asked_for.iter().copied().filter(is_missing);
        let failed = failed
            .map(|name| Check::failed(name, format!("it could not be made: {}", reason(name))));
        let missing: Vec<Check> = skipped.chain(failed).collect();
        report.checks.extend(missing);

        let mut seen = std::collections::HashSet::new();
        report.warnings.retain(|warning| seen.insert(warning.message.clone()));
        if gates.strict {
            report.checks.push(strict(&report));
        }
        report.passed = report.failure().is_none();
        report
    }
}

/// Fails on what otherwise passes for want of knowledge, and on a model that is of no use.
fn strict(report: &Verification) -> Check {
    // Nobody asks for a record that another program's file cannot have.
    let was_asked_for = |check: &&Check| !matches!(check.name, "digests" | "metadata");
    let skipped =
        report.checks.iter().filter(|check| check.status == Status::Skipped).filter(was_asked_for);
    let skipped = skipped
        .map(|check| format!("the {} check could not be made: {}", check.name, check.detail));
    let warnings = report.warnings.iter();
    let warnings =
        warnings.filter(|own| matches!(own.id(), Code::UnknownSetting | Code::NearChance));
    let differences = warnings.map(|warning| warning.message.clone()).chain(skipped).collect();
    let detail = "every setting is known, every check was made, and the model beats chance";
    Check::of("strict", differences, detail)
}

#[cfg(feature = "server")]
use crate::checks::server::check as server;

#[cfg(not(feature = "server"))]
fn server(
    _: &mut Decoder,
    _: &Model,
    _: &[u32],
    _: &Request,
    _: &mut Vec<Warning>,
    _: &Progress,
) -> Result<Check> {
    let message = "this build has no network code for --server";
    Err(Error::usage(message, "build with the `hub` feature"))
}
