//! `tokenizer.json`, recognised by the structure of its pipeline.
//!
//! llama.cpp's converter looks up a hash of some encoded text, and so fails on any new vocabulary.
//! The steps themselves say what the tokenizer does.

use serde_json::json;
use tritpack_ternary::{
    Code, Original, Pipeline, Result, SPLITS, Segmenter, Split, Step, TextsBuilder, TokenKind,
    Warning,
};

use super::class::{self, ByteLevelClass, TokenizerClass};
use super::lists::Lists;
use super::table::{Added, Table};
use super::{Core, Setup, UNSUPPORTED, Wrapping, keys, pieces, scores};
use crate::json::Node;

/// SentencePiece's stand-in for a space.
pub(crate) const SPACE: &str = "\u{2581}";

/// `lists` are those of `file`, if they were taken out of it.
pub(super) fn read(
    file: Node,
    lists: Option<Lists>,
    setup: Setup,
    warnings: &mut Vec<Warning>,
) -> Result<Core> {
    let model = file.at("model");
    if model.at("type").get_or("BPE")? != "BPE" {
        return Err(model.at("type").unsupported(UNSUPPORTED));
    }
    review(file, warnings)?;
    let lists = &lists.map_or_else(|| Lists::of(model), Ok)?;
    let is_pieces = model.at("byte_fallback").get_or(false)?
        && !stages(file.at("pre_tokenizer")).iter().any(|stage| kind(*stage) == "ByteLevel");
    let class = applicable_class(setup.class, is_pieces, warnings);
    let mut table = Table::new(setup.rows);
    for (id, text) in lists.tokens() {
        let is_byte = is_pieces && pieces::is_byte(text);
        table.set(id as usize, text, if is_byte { TokenKind::Byte } else { TokenKind::Normal })?;
    }
    add_tokens(file, Setup { class, ..setup }, &mut table, warnings)?;
    let unknown = model.at("unk_token").get()?.and_then(|text| lists.id(text));
    let mut original = Pipeline {
        normalizer: file.at("normalizer").value.to_string(),
        pre_tokenizer: file.at("pre_tokenizer").value.to_string(),
        normalized: Vec::new(),
        merges: Vec::new(),
        ignore_merges: model.at("ignore_merges").get_or(false)?,
        byte_fallback: model.at("byte_fallback").get_or(false)?,
        unknown,
        fuse_unknown: model.at("fuse_unk").get_or(false)?,
    };
    let segmenter = match class {
        TokenizerClass::ByteLevel(class) => {
            class_byte_pairs(file, lists, class, &mut original, warnings)?
        }
        _ if is_pieces => scored_pieces(file, lists, setup, &mut original, warnings)?,
        _ => byte_pairs(lists, byte_level_stages(file)?, original.ignore_merges),
    };
    let mut default_roles = class.roles();
    default_roles[3] = default_roles[3].or(file.value["padding"]["pad_token"].as_str());
    if let TokenizerClass::Plain = class {
        check_decoder(file.at("decoder"), is_pieces)?;
    }
    let mut wrapping = wrapping(file.at("post_processor"))?;
    // This class alone also builds its own post-processor, which adds nothing.
    if class.name() == class::GPT_NEOX && std::mem::take(&mut wrapping) != [None; 2] {
        warnings.push(overridden(class.name(), "`post_processor`"));
    }
    Ok(Core {
        table,
        segmenter,
        original: Original::Pipeline(original),
        wrapping: Wrapping::Fixed(wrapping),
        default_ids: [None, None, unknown, None],
        default_roles: default_roles.map(|text| text.map(String::from)),
    })
}

/// `class`, unless it is for the other kind of BPE and so could not spell a space.
fn applicable_class(
    class: TokenizerClass,
    is_pieces: bool,
    warnings: &mut Vec<Warning>,
) -> TokenizerClass {
    match class {
        // transformers sees this mismatch itself.
        TokenizerClass::Llama if !is_pieces => TokenizerClass::Plain,
        TokenizerClass::ByteLevel(_) if is_pieces => {
            warnings.push(class.passed_over());
            TokenizerClass::Plain
        }
        _ => class,
    }
}

fn overridden(class: &str, part: &str) -> Warning {
    let message = format!(
        "transformers' `{class}` passes over {part} in `tokenizer.json`, and so does tritpack"
    );
    Warning::new(Code::SettingIgnored, message)
}

/// Enters the file's added tokens. A class with stages of its own does not read them if
/// `tokenizer_config.json` has a list.
fn add_tokens(
    file: Node,
    setup: Setup,
    table: &mut Table,
    warnings: &mut Vec<Warning>,
) -> Result<()> {
    let tokens = keys::list(file.at("added_tokens"))?.items();
    let tokens = tokens.map(|token| Added::read(token.at("id").require()?, token, warnings));
    let mut tokens = tokens.collect::<Result<Vec<_>>>()?;
    let listed = setup.settings.at("added_tokens_decoder");
    if !matches!(setup.class, TokenizerClass::Plain) {
        tokens.sort_by_key(|token| token.id);
        if listed.is_set() {
            let is_lost = |token: &&Added| {
                listed.value[token.id.to_string()]["content"] != token.text
                    && table.text(token.id).is_none()
            };
            warnings.extend(tokens.iter().find(is_lost).map(|token| {
                let part = format!("`{:.100}`, which `added_tokens_decoder` lacks,", token.text);
                overridden(setup.class.name(), &part)
            }));
            return Ok(());
        }
    }
    tokens.iter().try_for_each(|token| table.add(token))
}

/// Gives each key of the file, its model and its stages its class.
fn review(file: Node, warnings: &mut Vec<Warning>) -> Result<()> {
    let model = file.at("model");
    keys::PIPELINE.review(file, warnings)?;
    keys::MODEL.review(model, warnings)?;
    if model.at("dropout").get_or(0.0)? != 0.0 {
        let message = "`dropout` in `tokenizer.json` skips merges at random, and is left out";
        warnings.push(Warning::new(Code::SettingIgnored, message));
    }
    let parts = ["normalizer", "pre_tokenizer", "post_processor", "decoder"];
    parts.into_iter().try_for_each(|part| review_stage(file.at(part), warnings))
}

fn review_stage(stage: Node, warnings: &mut Vec<Warning>) -> Result<()> {
    // A stage of another type is named by the code that would have to run it.
    if let Some(table) = keys::stage(kind(stage)) {
        table.review(stage, warnings)?;
    }
    parts(stage).try_for_each(|part| review_stage(part, warnings))
}

/// Refuses a stage that turns tokens into other text than GGUF's two kinds of tokenizer do.
fn check_decoder(decoder: Node, is_pieces: bool) -> Result<()> {
    let is_usual = |stage: &Node| match kind(*stage) {
        "ByteLevel" => !is_pieces,
        "Replace" => stage.value["pattern"]["String"] == SPACE && stage.value["content"] == " ",
        "Metaspace" | "ByteFallback" | "Strip" => is_pieces,
        other => other == "Fuse",
    };
    let unusual = stages(decoder).into_iter().find(|stage| !is_usual(stage));
    unusual.map_or(Ok(()), |stage| Err(stage.unsupported(UNSUPPORTED)))
}

fn kind(stage: Node<'_>) -> &str {
    stage.value["type"].as_str().unwrap_or_default()
}

/// The stages of a normalizer, pre-tokenizer, post-processor or decoder, with sequences laid flat.
fn stages(stage: Node) -> Vec<Node> {
    if kind(stage) != "Sequence" {
        return Vec::from_iter(stage.is_set().then_some(stage));
    }
    parts(stage).flat_map(stages).collect()
}

/// The stages that a sequence lists.
fn parts(sequence: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    let lists = ["normalizers", "pretokenizers", "processors", "decoders"];
    lists.into_iter().flat_map(move |list| sequence.at(list).items())
}

/// The split of a byte-level `file`, and whether it normalizes to NFC.
fn byte_level_stages(file: Node) -> Result<(&'static Split, bool)> {
    let normalizers = stages(file.at("normalizer"));
    if let Some(other) = normalizers.iter().find(|stage| kind(**stage) != "NFC") {
        return Err(other.unsupported(UNSUPPORTED));
    }
    let cutter = file.at("pre_tokenizer");
    let steps: Option<Vec<Step>> = stages(cutter).into_iter().map(step).collect();
    let split = SPLITS.iter().find(|split| Some(split.steps) == steps.as_deref());
    Ok((split.ok_or_else(|| cutter.unsupported(UNSUPPORTED))?, !normalizers.is_empty()))
}

fn byte_pairs(
    lists: &Lists,
    (split, nfc): (&'static Split, bool),
    ignore_merges: bool,
) -> Segmenter {
    let mut merges = TextsBuilder::default();
    for (left, right) in lists.merges() {
        merges.push_joined(&[left, " ", right]);
    }
    Segmenter::BytePairs { split, merges: merges.finish(), ignore_merges, nfc }
}

/// The file's merges behind the stages of `class`.
fn class_byte_pairs(
    file: Node,
    lists: &Lists,
    class: &'static ByteLevelClass,
    original: &mut Pipeline,
    warnings: &mut Vec<Warning>,
) -> Result<Segmenter> {
    let own = class.stages();
    let of_class = byte_level_stages(Node { value: &own, ..file })?;
    let of_file = byte_level_stages(file);
    if of_file.as_ref().ok() != Some(&of_class) || original.ignore_merges {
        // Models such as SmolLM were trained with stages of their own under this class's name,
        // since transformers 4 ran the file. Version 5 would have saved the class's stages.
        if class.name == class::GPT2 {
            warnings.push(TokenizerClass::ByteLevel(class).passed_over());
            return Ok(byte_pairs(lists, of_file?, original.ignore_merges));
        }
        warnings.push(overridden(class.name, "the pre-tokenizer, normalizer and `ignore_merges`"));
        original.normalizer = own["normalizer"].to_string();
        original.pre_tokenizer = own["pre_tokenizer"].to_string();
    }
    original.ignore_merges = false;
    original.byte_fallback = false;
    original.unknown = None;
    Ok(byte_pairs(lists, of_class, false))
}

fn step(stage: Node<'_>) -> Option<Step<'_>> {
    let flag = |key, default| stage.at(key).get_or(default).ok();
    match (kind(stage), stage.value["behavior"].as_str()) {
        ("Split", Some("Isolated")) if !flag("invert", false)? => {
            stage.value["pattern"]["Regex"].as_str().map(Step::Pattern)
        }
        ("Punctuation", Some("Contiguous")) => Some(Step::Punctuation),
        ("Digits", _) => Some(Step::Digits { individual: flag("individual_digits", false)? }),
        ("ByteLevel", _) if !flag("add_prefix_space", true)? => {
            Some(Step::ByteLevel { pattern: flag("use_regex", true)? })
        }
        _ => None,
    }
}

/// Where a space is put in front of text.
#[derive(Clone, Copy, Default)]
struct Prefix {
    at_start: bool,
    after_added: bool,
    before_space: bool,
}

/// A SentencePiece model that was saved as merges.
fn scored_pieces(
    file: Node,
    lists: &Lists,
    setup: Setup,
    original: &mut Pipeline,
    warnings: &mut Vec<Warning>,
) -> Result<Segmenter> {
    let in_file = prefix(file);
    // transformers builds this class's pipeline from its settings, whatever the file says.
    let prefix = if let TokenizerClass::Llama = setup.class {
        let has_prefix = in_file.map_or(true, |prefix| prefix.at_start);
        let [at_start, after_added] = pieces::llama_prefixes(setup.settings, has_prefix, warnings)?;
        let scheme = match (at_start, after_added) {
            (true, true) => "always",
            (true, false) => "first",
            (false, _) => "never",
        };
        let stage = json!({
            "type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false,
        });
        original.normalizer = json!(null).to_string();
        original.pre_tokenizer = stage.to_string();
        original.ignore_merges = false;
        original.fuse_unknown = true;
        Prefix { at_start, after_added, before_space: false }
    } else {
        in_file?
    };
    let (scores, merges) = scores::of_merges(file, lists)?;
    original.merges = merges;
    Ok(Segmenter::Pieces {
        scores,
        space_prefix: prefix.at_start,
        prefix_after_added: prefix.after_added,
        prefix_before_space: prefix.before_space || !prefix.at_start,
    })
}

/// Where the file's own pipeline puts a space.
fn prefix(file: Node) -> Result<Prefix> {
    let mut prefix = Prefix::default();
    for stage in [stages(file.at("normalizer")), stages(file.at("pre_tokenizer"))].concat() {
        let value = stage.value;
        match kind(stage) {
            "Prepend" if value["prepend"] == SPACE => {
                prefix = Prefix { at_start: true, after_added: true, before_space: true };
            }
            "Replace" if value["pattern"]["String"] == " " && value["content"] == SPACE => {}
            "Metaspace" if value["replacement"] == SPACE && value["split"] == false => {
                let scheme = stage.at("prepend_scheme").get_or("always")?;
                let adds = scheme != "never" && stage.at("add_prefix_space").get_or(true)?;
                prefix.at_start |= adds;
                prefix.after_added |= adds && scheme == "always";
            }
            _ => return Err(stage.unsupported(UNSUPPORTED)),
        }
    }
    Ok(prefix)
}

/// The token that the post-processor puts before a text, and the one after it.
fn wrapping(processor: Node) -> Result<[Option<u32>; 2]> {
    let mut wrapping = [None; 2];
    for stage in stages(processor).into_iter().filter(|stage| kind(*stage) != "ByteLevel") {
        if kind(stage) != "TemplateProcessing" {
            return Err(stage.unsupported(UNSUPPORTED));
        }
        let mut side = 0;
        for piece in stage.at("single").items() {
            let Some(name) = piece.at("SpecialToken").at("id").get::<&str>()? else {
                side = 1;
                continue;
            };
            for id in stage.at("special_tokens").at(name).at("ids").items() {
                if wrapping[side].replace(id.require()?).is_some() {
                    return Err(stage.at("single").unsupported(UNSUPPORTED));
                }
            }
        }
    }
    Ok(wrapping)
}
