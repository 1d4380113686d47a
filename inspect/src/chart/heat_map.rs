//! Zero density by layer and role.

use std::collections::BTreeMap;

use plotters::prelude::*;
use plotters::style::colors::colormaps::{ColorMap, DerivedColorMap};
use plotters::style::text_anchor::HPos;

use super::{BLUE, GREY, HALF_PAGE, INK, RED, label, svg};
use crate::Audit;
use crate::paper::CROSSING;
use crate::words::percent;

/// How far the colours reach on either side of the crossing. They are the same in every report,
/// so that models compare, and cover the published models' 30% to 51%.
const REACH: f64 = 0.175;
const LEFT: i32 = 74;
const FOOT: i32 = 74;

/// The map, if any ternary tensor is in a layer.
pub(crate) fn heat_map(audit: &Audit) -> Option<String> {
    let cells = cells(audit);
    let roles: Vec<&str> = audit.roles.iter().map(|role| role.role).collect();
    let roles: Vec<&str> = roles.into_iter().filter(|role| cells.contains_key(role)).collect();
    let layers = &audit.layers;
    let width = HALF_PAGE as i32 - LEFT - 4;
    let row_height = (190 / roles.len().max(1) as i32).clamp(18, 38);
    let bottom = row_height * roles.len() as i32 + 4;
    let edge = |column: usize| LEFT + (width as usize * column / layers.len()) as i32;

    let draw = |canvas: &super::Canvas| {
        let cell_width = width / layers.len() as i32;
        for (role, top) in roles.iter().zip((4..).step_by(row_height as usize)) {
            let middle = top + row_height / 2;
            canvas.draw_text(role, &label(INK, HPos::Right), (LEFT - 6, middle))?;
            for (column, layer) in layers.iter().enumerate() {
                let Some(&(zeros, weights)) = cells[role].get(&layer.layer) else { continue };
                let z = zeros as f64 / weights as f64;
                let left = edge(column);
                let right = edge(column + 1);
                let corners =
                    [(left, top), (right - i32::from(cell_width > 6), top + row_height - 1)];
                canvas.draw(&Rectangle::new(corners, colour(z).filled()))?;
                if cell_width >= 46 {
                    let ink = if (z - CROSSING).abs() > 0.7 * REACH { WHITE } else { INK };
                    let place = ((left + right) / 2, middle);
                    canvas.draw_text(&percent(z, 1), &label(ink, HPos::Center), place)?;
                }
            }
        }
        canvas.draw_text("layer", &label(GREY, HPos::Right), (LEFT - 6, bottom + 11))?;
        for (column, layer) in layers.iter().enumerate().step_by(layers.len().div_ceil(12)) {
            let place = ((edge(column) + edge(column + 1)) / 2, bottom + 11);
            canvas.draw_text(&layer.layer.to_string(), &label(INK, HPos::Center), place)?;
        }
        key(canvas, bottom + 32, width)
    };
    (!roles.is_empty()).then(|| svg((HALF_PAGE, (bottom + FOOT) as u32), draw))
}

/// The zeros and the weights, by role and layer.
fn cells(audit: &Audit) -> BTreeMap<&str, BTreeMap<u32, (u64, u64)>> {
    let mut cells = BTreeMap::<_, BTreeMap<_, (u64, u64)>>::new();
    for tensor in &audit.tensors {
        if let (Some(layer), Some(zeros)) = (tensor.layer, tensor.measures.zero_count) {
            let cell = cells.entry(tensor.role).or_default().entry(layer).or_default();
            *cell = (cell.0 + zeros, cell.1 + tensor.measures.weight_count);
        }
    }
    cells
}

/// Blue where BITCOS is smaller than five trits a byte, red where it is larger.
fn colour(zero_density: f64) -> RGBColor {
    let scale = DerivedColorMap::new(&[RED, RGBColor(240, 240, 240), BLUE]);
    scale.get_color(((zero_density - CROSSING) / REACH / 2.0 + 0.5).clamp(0.0, 1.0))
}

fn key(canvas: &super::Canvas, top: i32, width: i32) -> super::Drawn {
    const STEPS: i32 = 35;
    let edge = |step| LEFT + width * step / STEPS;
    for step in 0..STEPS {
        let z = CROSSING + REACH * (f64::from(2 * step + 1) / f64::from(STEPS) - 1.0);
        let corners = [(edge(step), top), (edge(step + 1), top + 10)];
        canvas.draw(&Rectangle::new(corners, colour(z).filled()))?;
    }
    let marks = [
        (format!("≤ {}", percent(CROSSING - REACH, 0)), HPos::Left, LEFT),
        (
            format!("{}: BITCOS ties five trits", percent(CROSSING, 1)),
            HPos::Center,
            LEFT + width / 2,
        ),
        (format!("≥ {}", percent(CROSSING + REACH, 0)), HPos::Right, LEFT + width),
    ];
    marks
        .iter()
        .try_for_each(|(text, side, x)| canvas.draw_text(text, &label(GREY, *side), (*x, top + 22)))
}
