//! Which layers have a sliding window, as transformers' config classes decide it.

use tritpack_ternary::{Code, Hyperparameters, LayerKind, Result, Windows};

use crate::json::Node;

const UNSUPPORTED: Code = Code::UnsupportedSetting;

/// The defaults of every class that has these settings.
const DEFAULT_WINDOW: usize = 4096;
const DEFAULT_FULL_LAYERS: usize = 28;

/// Marks the layers that slide. A window that spans the whole context is none.
pub(super) fn read(config: Node, rule: Windows, settings: &mut Hyperparameters) -> Result<()> {
    let window = size(config, rule, settings.context)?;
    // A hybrid's `layer_types` says which layers are recurrent, and has been read.
    if settings.delta_net.is_some() {
        return Ok(());
    }
    let layers = settings.layers.len();
    let kinds = config.at("layer_types");
    let slides = |kind: Node| match kind.require::<&str>()? {
        "full_attention" => Ok(false),
        "sliding_attention" if rule != Windows::Never => Ok(true),
        _ => Err(kind.unsupported(UNSUPPORTED)),
    };
    let listed = kinds.items().map(slides).collect::<Result<Vec<bool>>>()?;
    if window.is_none() && rule != Windows::Listed {
        return Ok(());
    }
    let sliding: Vec<bool> = match rule {
        Windows::OnRequestByLayer if listed.is_empty() => {
            let full = config.at("max_window_layers").get_or(DEFAULT_FULL_LAYERS)?;
            (0..layers).map(|layer| layer >= full).collect()
        }
        Windows::OnRequestByLayer | Windows::Listed if listed.len() == layers => listed,
        Windows::OnRequestByLayer | Windows::Listed => {
            return Err(kinds.invalid("one type for each layer"));
        }
        // The class would slide in every layer, whatever the list says.
        _ if listed.contains(&false) => return Err(kinds.unsupported(UNSUPPORTED)),
        _ => vec![true; layers],
    };
    for (layer, _) in settings.layers.iter_mut().zip(sliding).filter(|&(_, slides)| slides) {
        (layer.kind, layer.window) = (LayerKind::Sliding, window);
    }
    Ok(())
}

/// The window of the layers that slide.
fn size(config: Node, rule: Windows, context: usize) -> Result<Option<usize>> {
    let size = config.at("sliding_window");
    let switch = config.at("use_sliding_window");
    // Here alone a null, which turns the window off, differs from a missing key.
    let is_missing = config.value.get(size.key).is_none();
    let window = if is_missing { Some(DEFAULT_WINDOW) } else { size.get()? };
    let window = window.filter(|&window| window < context);
    match rule {
        Windows::Never if switch.get_or(false)? => Err(switch.unsupported(UNSUPPORTED)),
        // transformers' cache would then drop tokens that its attention mask lets through.
        Windows::Never if window.is_some() && !is_missing => Err(size.unsupported(UNSUPPORTED)),
        Windows::Never => Ok(None),
        Windows::Always => Ok(window),
        Windows::Listed => size.require::<usize>().map(|_| window),
        Windows::OnRequest | Windows::OnRequestByLayer if switch.get_or(false)? => Ok(window),
        Windows::OnRequest | Windows::OnRequestByLayer => Ok(None),
    }
}
