//! The tasks that write GGUF files: survey the source, plan each format, write, then publish.

mod engines;
mod ollama;
mod options;
mod report;
mod unpacked;

pub use options::{ConvertOptions, Embeddings};
pub(crate) use report::as_text;
pub use report::{Conversion, Detected, Output};
use tritpack_converter::Watch;
use tritpack_packer::{Destination, Plan};
use tritpack_ternary::{Change, Code, Encoding, Model, Survey, Vocabulary, text};
pub use unpacked::Unpacked;

use self::engines::{Plans, smallest_for};
use self::ollama::Modelfile;
use self::options::Target;
use crate::verify::OutputVerifier;
use crate::{Context, Error, ErrorKind, Format, FormatAudit, Progress, Result, Source, Warning};

/// Writes a ternary checkpoint as GGUF, exactly or not at all.
///
/// No output takes its name until all are complete, synced and, if that is asked for, verified.
///
/// ```
/// use tritpack::{Context, ConvertOptions, Format, Source};
///
/// let folder = tempfile::tempdir()?;
/// let options = ConvertOptions::default().formats([Format::Tq1_0]).output(folder.path());
/// let report = tritpack::convert(&Source::new("testdata/llama3"), &options, &Context::default())?;
/// assert!(report.outputs[0].path.ends_with("llama3-TQ1_0.gguf"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn convert(source: &Source, options: &ConvertOptions, context: &Context) -> Result<Conversion> {
    options.check()?;
    context.install(|| {
        let (model, watch) = source.open_intact(&context.progress)?;
        let understood = model.architecture().and(model.vocabulary());
        understood.map_err(|error| match model.metadata {
            Some(_) => error.with_hint("`tritpack pack` repacks a GGUF without understanding it"),
            None => error,
        })?;
        write(source, &watch, &model, options, context)
    })
}

/// Writes a GGUF's ternary tensors in other formats, and carries everything else along untouched,
/// whether it is understood or not.
///
/// ```
/// use tritpack::{Context, ConvertOptions, Engine, Format, Source};
///
/// let source = Source::new("testdata/release/bitcos-v1.gguf.zst");
/// let options = ConvertOptions::default().for_engine(Engine::LlamaCpp).dry_run(true);
/// let report = tritpack::pack(&source, &options, &Context::default())?;
/// assert!(report.outputs[0].engines.contains(&Engine::LlamaCpp));
/// assert!(report.formats[&Format::Bitcos].fits);
/// # Ok::<(), tritpack::Error>(())
/// ```
pub fn pack(source: &Source, options: &ConvertOptions, context: &Context) -> Result<Conversion> {
    options.check()?;
    context.install(|| {
        let (mut model, watch) = source.open_intact(&context.progress)?;
        if model.metadata.is_none() {
            let message = format!("`{}` is a checkpoint, not a GGUF", source.path().display());
            return Err(Error::refused(Code::NotGguf, message, "use `tritpack convert`"));
        }
        if let Err(error) = model.check_runnable() {
            let message = format!("tritpack can repack this file, but not run it: {error}");
            model.warnings.push(Warning::new(Code::NotUnderstood, message));
        }
        write(source, &watch, &model, options, context)
    })
}

fn write(
    source: &Source,
    watch: &Watch,
    opened: &Model,
    options: &ConvertOptions,
    context: &Context,
) -> Result<Conversion> {
    opened.ternary.clone()?;
    let progress = &context.progress;
    let (model, mut warnings) = prepare(opened, options, progress)?;
    let (surveys, probed) = rayon::join(
        || tritpack_packer::survey(&model, progress),
        || opened.vocabulary().map_or(Ok(Vec::new()), tritpack_text::probe_tokenizer),
    );
    let surveys = surveys.into_iter().map(Option::transpose).collect::<Result<Vec<_>>>()?;
    let templates = model.vocabulary().map_or(Vec::new(), tritpack_text::check_templates);
    warnings.extend(probed?.into_iter().chain(templates).chain(options.output_warning()));
    let plans = plan(&model, &surveys, options, progress)?;

    let mut report = Conversion {
        formats: plans.iter().map(|(&f, plan)| (f, FormatAudit::planned(f, plan))).collect(),
        source: Detected::new(&model, &surveys),
        dry_run: options.dry_run,
        outputs: Vec::new(),
        strict_failure: None,
        warnings,
    };
    let unknown = report.warnings.iter().find(|warning| warning.id() == Code::UnknownSetting);
    if let Some(warning) = unknown.filter(|_| options.verification.gates.strict) {
        report.strict_failure = Some(warning.message.clone());
        return Ok(report);
    }
    let mut outputs: Vec<(&Plan, Destination)> = Vec::new();
    for choice in choose(&plans, &options.target) {
        match choice {
            Ok(plan) => outputs.push((plan, options.destination(&model.name, plan.format()))),
            // A dry run was asked whether the format fits, and "no" is an answer.
            Err(error) if options.dry_run => {
                report.warnings.push(Warning::new(error.id(), error.to_string()));
            }
            Err(error) => return Err(error),
        }
    }
    report.warn(outputs.iter().flat_map(|(plan, _)| plan.warnings(options.engine())));
    let for_ollama = outputs.first().filter(|_| options.is_for_ollama());
    let modelfile = for_ollama.map(|(_, gguf)| Modelfile::new(&model, &gguf.path)).transpose()?;
    report.warn(modelfile.iter().flat_map(|modelfile| modelfile.warnings.clone()));
    let describe = |plan, destination, bytes, source: &Detected| Output {
        unpacked: unpacked::find(plan, &plans, options),
        modelfile: modelfile.as_ref().map(|modelfile| modelfile.path.clone()),
        ..Output::new(plan, destination, bytes, source, options.engine())
    };

    if options.dry_run {
        for (plan, destination) in &outputs {
            let bytes = if destination.zstd {
                tritpack_packer::measure_zstd(plan, progress)?
            } else {
                plan.file_bytes()
            };
            report.outputs.push(describe(plan, destination, bytes, &report.source));
        }
        return Ok(report);
    }
    // A Modelfile that is in the way is refused before the long write, and not only after it.
    if let Some(Modelfile { path, text, .. }) = &modelfile {
        outputs[0].1.check_attachment(path, text.as_bytes())?;
    }
    let mut staged = tritpack_packer::write(&outputs, progress)?;
    if let Some(Modelfile { path, text, .. }) = &modelfile {
        staged[0].attach(path, text.as_bytes())?;
    }
    report.warnings.extend(model.tensors.iter().filter_map(|tensor| tensor.underflow()));
    let source = source.pinned(watch);
    let verifier = || OutputVerifier::new(&source, opened, &options.verification, context);
    let mut verifier = watch.excuse(options.verifies().then(verifier).transpose())?;
    for ((plan, destination), staged) in outputs.iter().zip(&staged) {
        let mut output = describe(plan, destination, staged.bytes()?, &report.source);
        if let Some(verifier) = &mut verifier {
            let is_last = report.outputs.len() + 1 == outputs.len();
            let verification = watch.excuse(verifier.verify(staged.path(), is_last))?;
            report.warn(verification.warnings.iter().cloned());
            output.verification = Some(verification);
        }
        report.outputs.push(output);
    }
    watch.check()?;
    if report.passed() {
        report.warnings.extend(tritpack_packer::publish(staged, progress)?);
    }
    Ok(report)
}

/// The model as every format is to store it, and the warnings that apply to it.
fn prepare(
    source: &Model,
    options: &ConvertOptions,
    progress: &Progress,
) -> Result<(Model, Vec<Warning>)> {
    let mut model = source.in_gguf_order();
    let mut warnings = source.warnings.clone();
    warnings.extend(tritpack_packer::rotation_warning(source));
    if let Some(encoding) = options.embeddings.encoding() {
        change_embeddings(&mut model, encoding, progress)?;
    }
    if !options.keys.is_empty() {
        warnings.extend(tritpack_packer::set_keys(&mut model, &options.keys)?);
        // A new template or stop token may be the very cure for this.
        warnings.retain(|warning| warning.id() != Code::TurnEndMissing);
        warnings.extend(model.vocabulary().ok().and_then(Vocabulary::turn_warning));
    }
    Ok((model, warnings))
}

fn change_embeddings(model: &mut Model, encoding: Encoding, progress: &Progress) -> Result<()> {
    let vocabulary = model.tensors.iter().filter(|tensor| tensor.role().is_vocabulary());
    let changing = vocabulary.filter(|tensor| tensor.encoding() != Some(encoding));
    let note = text::list(changing.map(|t| format!("`{}` was {}", t.name, t.stored_as)), "and");
    if !note.is_empty() {
        let change = Change::Embeddings(encoding);
        model.apply(&change, progress)?;
        model.provenance.record(&change, note);
    }
    Ok(())
}

fn plan(
    model: &Model,
    surveys: &[Option<Survey>],
    options: &ConvertOptions,
    progress: &Progress,
) -> Result<Plans> {
    let is_considered = |format: &&Format| match &options.target {
        _ if options.dry_run => true,
        Target::Formats(formats) => formats.contains(format),
        Target::Engine(build) => build.engine().has_format(**format),
    };
    let plan = |&format| match Plan::new(model, surveys, format, &options.plan, progress) {
        Err(error) if error.kind() != ErrorKind::Refused => Err(error),
        plan => Ok((format, plan)),
    };
    Format::ALL.iter().filter(is_considered).map(plan).collect()
}

/// The plan of each file that is asked for.
fn choose<'a>(plans: &'a Plans, target: &Target) -> Vec<Result<&'a Plan>> {
    match target {
        Target::Formats(formats) => {
            formats.iter().map(|format| plans[format].as_ref().map_err(Clone::clone)).collect()
        }
        Target::Engine(engine) => vec![smallest_for(*engine, plans)],
    }
}
