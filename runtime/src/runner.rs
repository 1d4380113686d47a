//! A model's weights on a device. They are loaded once, and serve any number of sequences.

use std::hash::{DefaultHasher, Hash, Hasher};

use tritpack_kernels::sample::{Answer, Query};
use tritpack_ternary::{Architecture, Code, Error, Model, Progress, Result};

use crate::backend::{Backend, Footprint, check_finite};
use crate::batch::{Batch, Sequence, Snapshot, State, Wanted};
use crate::division::divide;
use crate::loading::{Capabilities, Loaded};
use crate::pipeline::{Pending, Pipeline, unless_fault};
use crate::rope::RopeClass;
use crate::settings::Settings;
use crate::steps::Program;
use crate::trace::{Output, Record, Rounding};

/// A loaded model, which takes batches. All ranks make the same calls, and get the same results.
pub struct Runner {
    architecture: Architecture,
    /// The steps that this rank takes.
    program: Program,
    backend: Box<dyn Backend>,
    pipeline: Pipeline,
    capabilities: Capabilities,
    /// Why the pass in hand has no logits, on the last stage.
    refusal: Option<Error>,
    /// The last stage's logits, on the other ranks.
    logits: Vec<f32>,
}

impl Runner {
    /// Loads this rank's share of `model`.
    pub fn load(model: &Model, settings: &Settings, progress: &Progress) -> Result<Self> {
        let (model, program) = lower(model, settings)?;
        let ranks = &settings.ranks;
        let mut stretches = None;
        if ranks.count() > 1 {
            ranks.agree("model digest", quick_digest(&model)?)?;
            ranks.agree("activation scale", model.activations.name())?;
            stretches = divide(&model, &program, settings)?;
        }
        let loaded = match stretches {
            Some(stretches) => Loaded::by_layers(&model, &program, stretches, settings, progress),
            None => Loaded::by_rows(&model, program, settings, progress),
        };
        Self::new(&model, loaded?)
    }

    /// Loads all of `model` on one `rank`. The others compute nothing, and get its results.
    pub fn load_on(
        rank: usize,
        model: &Model,
        settings: &Settings,
        progress: &Progress,
    ) -> Result<Self> {
        let (model, program) = lower(model, settings)?;
        let mut stretches = vec![0..0; settings.ranks.count()];
        stretches[rank] = 0..program.blocks().count();
        Self::new(&model, Loaded::by_layers(&model, &program, stretches, settings, progress)?)
    }

    fn new(model: &Model, loaded: Loaded) -> Result<Self> {
        let Loaded { program, backend, pipeline, capabilities } = loaded;
        let architecture = model.architecture()?.clone();
        let (refusal, logits) = (None, Vec::new());
        Ok(Self { architecture, program, backend, pipeline, capabilities, refusal, logits })
    }

    /// How many passes must be in flight for all ranks to have work.
    pub fn depth(&self) -> usize {
        self.pipeline.stages.len()
    }

    /// The same while there are only prompts. One more pass lets a rank go on while the next is late.
    pub fn prompt_depth(&self) -> usize {
        self.depth() + usize::from(self.depth() > 1)
    }

    /// The first rank with each kind of device, if ranks divide the model by layers.
    pub fn distinct_ranks(&self) -> Option<&[usize]> {
        (self.pipeline.ranks.count() > 1).then_some(&self.capabilities.distinct_ranks)
    }

    /// The model's layers and sizes.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// What the weights cost as loaded.
    pub fn footprint(&self) -> &Footprint {
        self.backend.footprint()
    }

    /// Where it computes with fewer bits than f32 has.
    pub fn rounding(&self) -> &Rounding {
        &self.capabilities.rounding
    }

    /// Whether [`Self::forward`] runs the steps in another way than [`Self::trace`] does.
    pub fn overlaps_steps(&self) -> bool {
        self.capabilities.overlaps_steps
    }

    /// The most tokens that a batch may have.
    pub fn batch_size(&self) -> usize {
        self.capabilities.pass_sizes.most_tokens
    }

    /// The best size for the passes over so many `tokens` of prompts.
    pub fn piece_length(&self, tokens: usize) -> usize {
        self.capabilities.pass_sizes.piece_length(tokens, self.depth())
    }

    /// The most rows of logits that sampling and scoring hold at once.
    pub fn logit_rows(&self) -> usize {
        self.backend.logit_rows()
    }

    /// Whether some layer keeps a state that only a [`Snapshot`] can take back.
    pub fn is_recurrent(&self) -> bool {
        self.architecture.layers.iter().any(|layer| layer.attention().is_none())
    }

    /// The rope factors of a text of `length` tokens in all.
    pub fn rope_class(&self, length: usize) -> RopeClass {
        RopeClass::of(&self.architecture, length)
    }

    /// Makes room for a new text of up to `capacity` tokens.
    pub fn sequence(&self, capacity: usize) -> Result<Sequence> {
        check_length(capacity, self.architecture.settings.context)?;
        Sequence::new(&*self.backend, capacity, self.rope_class(capacity))
    }

    /// Empties a sequence by writing to all its memory, which a system hands over only then.
    pub fn claim_memory(&self, sequence: &mut Sequence) -> Result<()> {
        sequence.position = 0;
        let blank = self.sequence(sequence.capacity)?;
        self.backend.copy_caches(&blank.caches, &mut sequence.caches, sequence.capacity)?;
        self.backend.copy_recurrent(&blank.recurrent, &mut sequence.recurrent)
    }

    /// Empties a sequence, for a new text of `length` tokens in all.
    pub fn restart(&self, sequence: &mut Sequence, length: usize) -> Result<()> {
        check_length(length, sequence.capacity)?;
        sequence.position = 0;
        sequence.rope_class = self.rope_class(length);
        Ok(())
    }

    /// Makes room for the recurrent state of one sequence.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot { position: 0, recurrent: self.backend.new_recurrent()? })
    }

    /// Records where a sequence is now.
    pub fn save(&self, sequence: &Sequence, snapshot: &mut Snapshot) -> Result<()> {
        snapshot.position = 0;
        self.backend.copy_recurrent(&sequence.recurrent, &mut snapshot.recurrent)?;
        snapshot.position = sequence.position;
        Ok(())
    }

    /// Cuts a sequence back to `position` tokens. A recurrent model needs a `snapshot` that was
    /// taken after just those tokens, unless they are none or all.
    pub fn rewind(
        &self,
        sequence: &mut Sequence,
        position: usize,
        snapshot: Option<&Snapshot>,
    ) -> Result<()> {
        assert!(position <= sequence.position, "a sequence can only be cut back");
        if self.is_recurrent() && position != 0 && position != sequence.position {
            self.backend.copy_recurrent(taken_at(snapshot, position), &mut sequence.recurrent)?;
        }
        sequence.position = position;
        Ok(())
    }

    /// Makes `to` hold the first `position` tokens of `from`, under the rule of [`Self::rewind`].
    pub fn copy_prefix(
        &self,
        from: &Sequence,
        to: &mut Sequence,
        position: usize,
        snapshot: Option<&Snapshot>,
    ) -> Result<()> {
        assert!(position <= from.position.min(to.capacity), "both sequences have room for it");
        to.position = 0;
        to.rope_class = from.rope_class;
        self.backend.copy_caches(&from.caches, &mut to.caches, position)?;
        if self.is_recurrent() && position != 0 {
            let is_whole = position == from.position;
            let state = if is_whole { &from.recurrent } else { taken_at(snapshot, position) };
            self.backend.copy_recurrent(state, &mut to.recurrent)?;
        }
        to.position = position;
        Ok(())
    }

    /// Takes a batch, and returns the wanted logits row by row. If this fails, the sequences of a
    /// recurrent model must be restarted, and others are where they were.
    pub fn forward(&mut self, mut batch: Batch) -> Result<&[f32]> {
        self.run_to_head(&mut batch)?;
        let logits = if self.pipeline.is_last() {
            let logits = match self.refusal.take() {
                Some(refusal) => Err(refusal),
                None => self.pipeline.named(logits(&mut *self.backend, &self.program, &mut batch)),
            };
            self.pipeline.publish_logits(logits)?
        } else {
            self.logits = self.pipeline.logits()?;
            &self.logits
        };
        batch.finish();
        Ok(logits)
    }

    /// Takes a batch, and answers a query about each wanted row. That spares moving logits off the
    /// device, and holding more than a few rows of them. It fails as [`Self::forward`] does.
    pub fn sample(&mut self, mut batch: Batch, queries: &[Query]) -> Result<Vec<Answer>> {
        self.run_to_head(&mut batch)?;
        let pending = self.ask(&mut batch, queries)?;
        let answers = self.collect(pending)?;
        batch.finish();
        Ok(answers)
    }

    /// As [`Self::sample`], but returns once this rank has done its part. The sequences move on at
    /// once, so the next pass may continue them. If this one fails, they must be restarted.
    pub fn submit(&mut self, mut batch: Batch, queries: &[Query]) -> Result<Pending> {
        self.run_to_head(&mut batch)?;
        self.answer(batch, queries)
    }

    /// Waits for the answers of a submitted pass. Passes are collected in order, or never.
    pub fn collect(&mut self, pending: Pending) -> Result<Vec<Answer>> {
        self.pipeline.answers(pending)
    }

    /// The first half of [`Self::submit`], for a caller whose queries are not ready yet. The device
    /// is at work when this returns.
    pub(crate) fn begin(&mut self, batch: &mut Batch) -> Result<()> {
        self.run_to_head(batch)?;
        self.backend.start()
    }

    /// The second half of [`Self::submit`].
    pub(crate) fn answer(&mut self, mut batch: Batch, queries: &[Query]) -> Result<Pending> {
        let pending = self.ask(&mut batch, queries)?;
        batch.finish();
        Ok(pending)
    }

    /// Takes this rank's steps, but for the head. A refusal goes on to the last stage, which keeps it.
    fn run_to_head(&mut self, batch: &mut Batch) -> Result<()> {
        self.check(batch)?;
        if !self.pipeline.is_stage() {
            return Ok(());
        }
        let Self { architecture, program, backend, pipeline, refusal, .. } = self;
        let steps = program.steps.len() - usize::from(pipeline.is_last());
        let mut run = |input: Option<Vec<f32>>| {
            input.map_or(Ok(()), |residual| backend.resume(batch, &residual))?;
            for step in 0..steps {
                backend.run(step..step + 1, batch)?;
                pipeline.ranks.keep_in_touch();
            }
            match pipeline.is_last() {
                true => Ok(Vec::new()),
                false => backend.read(steps - 1, Output::Residual, architecture.settings.width),
            }
        };
        let residual = pipeline.input().and_then(|input| pipeline.named(run(input)));
        if !pipeline.is_last() {
            return pipeline.pass_on(residual);
        }
        *refusal = unless_fault(residual)?.err();
        Ok(())
    }

    /// Has the last stage run the head, and send its answers to all.
    fn ask(&mut self, batch: &mut Batch, queries: &[Query]) -> Result<Pending> {
        assert_eq!(queries.len(), batch.wanted_rows().count(), "each wanted row has a query");
        let Self { program, backend, pipeline, refusal, .. } = self;
        let mut answers = || {
            let mut answers = Vec::new();
            if queries.is_empty() {
                // A device reports a failure only when something is read.
                logits(&mut **backend, program, batch)?;
            }
            for queries in queries.chunks(backend.logit_rows()) {
                let rows = answers.len()..answers.len() + queries.len();
                answers.extend(backend.sample(batch, rows, queries)?);
                pipeline.ranks.keep_in_touch();
            }
            Ok(answers)
        };
        let outcome = || refusal.take().map_or_else(|| pipeline.named(answers()), Err);
        let outcome = pipeline.is_last().then(outcome);
        pipeline.end_with_answers(outcome)
    }

    /// Takes a batch, and returns the first of the likeliest tokens for each wanted row.
    pub fn likeliest_each(&mut self, batch: Batch) -> Result<Vec<u32>> {
        let queries = vec![Query::LIKELIEST; batch.wanted_rows().count()];
        Ok(self.sample(batch, &queries)?.iter().map(|answer| answer.token).collect())
    }

    /// The same for more tokens of just one sequence.
    pub fn likeliest(&mut self, sequence: &mut Sequence, tokens: &[u32]) -> Result<u32> {
        Ok(self.likeliest_each(Batch::of(sequence, tokens, Wanted::Last))?[0])
    }

    /// Takes more tokens of one sequence a step at a time, and records what each step leaves.
    pub fn trace(&mut self, sequence: &mut Sequence, tokens: &[u32]) -> Result<Vec<Record>> {
        let mut batch = Batch::of(sequence, tokens, Wanted::All);
        self.check(&batch)?;
        let Self { architecture, program, backend, pipeline, .. } = self;
        let mut record = |input: Option<Vec<f32>>| {
            input.map_or(Ok(()), |residual| backend.resume(&batch, &residual))?;
            let mut outputs = Vec::new();
            for (index, step) in program.steps.iter().enumerate() {
                backend.run(index..index + 1, &mut batch)?;
                for (output, width) in step.outputs(architecture) {
                    outputs.push(backend.read(index, output, width)?);
                }
            }
            Ok(outputs)
        };
        let outputs = pipeline.input().and_then(|input| pipeline.named(record(input)));
        if pipeline.is_stage() && !pipeline.is_last() {
            // A stretch's last output is the residual stream.
            let residual = outputs.as_ref().map(|own| own[own.len() - 1].clone());
            pipeline.pass_on(residual.map_err(Error::clone))?;
        }
        let records = pipeline.share_records(outputs, tokens.len())?;
        batch.finish();
        Ok(records)
    }

    fn check(&self, batch: &Batch) -> Result<()> {
        assert!((1..=self.batch_size()).contains(&batch.tokens.len()), "the batch has a bad size");
        let vocabulary = self.architecture.settings.vocabulary;
        match batch.tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(token) => {
                let message = format!("token {token} is not among the model's {vocabulary}");
                Err(Error::usage(message, "use the ids of this model's own tokenizer"))
            }
            None => Ok(()),
        }
    }
}

/// `model` as it is computed, and its steps.
fn lower(model: &Model, settings: &Settings) -> Result<(Model, Program)> {
    let mut model = model.in_gguf_order();
    model.activations = settings.activations.unwrap_or(model.activations);
    let program = Program::lower(&model)?;
    Ok((model, program))
}

/// Runs the head, after all other steps.
fn logits<'a>(
    backend: &'a mut dyn Backend,
    program: &Program,
    batch: &mut Batch,
) -> Result<&'a [f32]> {
    backend.run(program.steps.len() - 1..program.steps.len(), batch)?;
    let logits = backend.logits(batch)?;
    check_finite(logits)?;
    Ok(logits)
}

fn taken_at(snapshot: Option<&Snapshot>, position: usize) -> &State {
    let snapshot = snapshot.filter(|snapshot| snapshot.position == position);
    &snapshot.expect("recurrent state goes back only to a snapshot").recurrent
}

/// Refuses a text that the model has no room for, or that gives it nothing to go on.
pub fn check_length(tokens: usize, context: usize) -> Result<()> {
    if tokens == 0 {
        return Err(Error::refused(Code::EmptyText, "the text has no tokens", "give some text"));
    }
    if tokens > context {
        let message = format!("{tokens} tokens do not fit the model's context of {context}");
        return Err(Error::refused(Code::ContextExceeded, message, "use a shorter text"));
    }
    Ok(())
}

/// Tells models apart without reading them: by their settings and vocabulary, the digests that
/// their file records, and a row of every tensor.
pub fn quick_digest(model: &Model) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    let digests = model.metadata.as_ref().and_then(|keys| keys.value("tritpack.digest.xxh3"));
    format!("{:?} {digests:?} {}", model.architecture, model.file_bytes).hash(&mut hasher);
    model.vocabulary().ok().map(|vocabulary| &vocabulary.tokens).hash(&mut hasher);
    for tensor in &model.tensors {
        let mut row = vec![0.0_f32; tensor.shape.columns()];
        tensor.read_values(0..1, &mut row)?;
        (&tensor.name, bytemuck::cast_slice::<_, u8>(&row)).hash(&mut hasher);
    }
    Ok(format!("{:016x}", hasher.finish()))
}
