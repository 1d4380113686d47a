//! A plain line chart, for the benchmarks.

use std::ops::Range;

use plotters::prelude::*;
use plotters::style::text_anchor::HPos;
use tritpack_ternary::text::printable;

use super::{BLUE, GREEN, GREY, INK, ORANGE, PINK, RED, RULE, SKY, font, label, svg};

const COLOURS: [RGBColor; 8] = [BLUE, RED, GREEN, PINK, ORANGE, SKY, INK, GREY];
const PLOT: (u32, u32) = (620, 420);

/// A standalone SVG of named series of `(x, y)` points, with a legend and a white background.
///
/// The y axis includes zero, so that heights compare. Points that are not finite are left out.
pub fn line_chart(
    title: &str,
    x_label: &str,
    y_label: &str,
    series: &[(String, Vec<(f64, f64)>)],
) -> String {
    let finite = |points: &[(f64, f64)]| -> Vec<(f64, f64)> {
        points.iter().copied().filter(|(x, y)| x.is_finite() && y.is_finite()).collect()
    };
    let all: Vec<_> = series.iter().flat_map(|(_, points)| finite(points)).collect();
    let xs = span(all.iter().map(|point| point.0));
    let ys = span(all.iter().map(|point| 1.05 * point.1).chain([0.0]));
    // The legend stands beside the plot, where it hides no line.
    let longest = series.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    let size = (PLOT.0 + 50 + 7 * longest as u32, PLOT.1.max(70 + 22 * series.len() as u32));

    svg(size, |canvas| {
        let canvas = canvas.margin(10, 0, 0, 0).titled(&printable(title), ("sans-serif", 20))?;
        let (plot, legend) = canvas.split_horizontally(PLOT.0);
        let mut chart = ChartBuilder::on(&plot)
            .margin(14)
            .x_label_area_size(42)
            .y_label_area_size(70)
            .build_cartesian_2d(xs, ys)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(RULE)
            .axis_style(GREY)
            .label_style(font(INK))
            .x_desc(printable(x_label))
            .y_desc(printable(y_label))
            .draw()?;
        for ((name, points), index) in series.iter().zip(0..) {
            let points = finite(points);
            let colour = COLOURS[index as usize % COLOURS.len()];
            // Hollow markers tell a second round of the colours from the first.
            let marker = ShapeStyle { filled: index < COLOURS.len() as i32, ..colour.into() };
            chart.draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?;
            chart.draw_series(points.into_iter().map(|point| Circle::new(point, 3, marker)))?;
            let y = 24 + 22 * index;
            legend.draw(&PathElement::new([(4, y), (28, y)], colour.stroke_width(2)))?;
            legend.draw(&Circle::new((16, y), 3, marker))?;
            legend.draw_text(&printable(name), &label(INK, HPos::Left), (36, y))?;
        }
        Ok(())
    })
}

/// From the least of `values` to the greatest. An axis needs a length, even for one value or none.
fn span(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let low = values.clone().reduce(f64::min).unwrap_or(0.0);
    low..values.reduce(f64::max).filter(|&high| high > low).unwrap_or(low + low.abs().max(1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_finite_point_is_marked_and_names_stay_text() {
        let points = vec![(0.0, 1.0), (0.5, f64::NAN), (1.0, 3.0)];
        let chart = line_chart("GEMV", "zeros", "GB/s", &[("<b>".into(), points)]);
        assert_eq!(chart.matches("<circle").count(), 2 + 1, "two points and the legend's");
        assert!(chart.contains("&lt;b&gt;") && !chart.contains("<b>"));
    }

    #[test]
    fn one_point_or_none_still_gives_a_chart() {
        for series in [vec![], vec![("flat".into(), vec![(2.0, 0.0)])]] {
            assert!(line_chart("t", "x", "y", &series).ends_with("</svg>\n"));
        }
    }
}
