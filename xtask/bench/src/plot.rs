//! SVG plots on logarithmic axes.

use anyhow::Result;
use plotters::prelude::*;

use crate::sweep::{Row, Spread};
use crate::trial::{Contestant, Provider, size_name};

/// Colours that differ with any kind of colour blindness: ours, two more, and a grey.
const COLOURS: [RGBColor; 4] =
    [RGBColor(213, 94, 0), RGBColor(0, 114, 178), RGBColor(0, 158, 115), RGBColor(140, 140, 140)];

const FONT: &str = "sans-serif";

struct Line {
    name: String,
    points: Vec<(u64, Spread)>,
}

/// Every contestant's figures for one kind of work.
pub fn figures(provider: Provider, rows: &[Row]) -> Result<String> {
    let work = rows[0].work;
    let line = |(column, (who, _)): (usize, &(Contestant, _))| Line {
        name: who.name().into(),
        points: rows.iter().filter_map(|row| Some((row.size, row.figures().nth(column)?.1))).collect(),
    };
    let lines: Vec<_> = rows[0].times.iter().enumerate().map(line).collect();
    draw(&format!("{} on {}", work.title(), provider.name()), work.unit(), &lines, None)
}

/// Our speed-up in each kind of work.
pub fn speed_ups(provider: Provider, rows: &[Row]) -> Result<String> {
    let line = |rows: &[Row]| Line {
        name: rows[0].work.title().into(),
        points: rows.iter().map(|row| (row.size, row.speed_up().1)).collect(),
    };
    let lines: Vec<_> = rows.chunk_by(|a, b| a.work == b.work).map(line).collect();
    let title = format!("ferrofab on {}, against the faster of libfabric and UCX", provider.name());
    draw(&title, "speed-up (over 1 is faster)", &lines, Some(1.0))
}

/// A work, and the speed-up of each user.
pub type Dots = (String, [Option<f64>; 3]);

/// A row for each work, with a dot for the speed-up of each of `users`.
pub fn dots(users: [&str; 3], rows: &[Dots]) -> Result<String> {
    let (low, high) = ends(rows.iter().flat_map(|(_, values)| values).flatten().copied().chain([1.0]));
    let (low, high, count) = (low / 1.2, high * 1.2, rows.len() as f64);
    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, (800, 110 + 26 * rows.len() as u32)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption("ferrofab against the fastest other transport", (FONT, 22))
        .margin(14)
        .x_label_area_size(46)
        .y_label_area_size(180)
        .build_cartesian_2d(
            Axis::new(low.log2()..high.log2(), round(low, high)),
            Axis::new(0.5 - count..0.5, (0..rows.len()).map(|row| -(row as f64)).collect()),
        )?;
    chart
        .configure_mesh()
        .x_desc("speed-up (over 1 is faster)")
        .x_label_formatter(&tick)
        .y_label_formatter(&|y| rows[-y as usize].0.clone())
        .label_style((FONT, 15))
        .bold_line_style(BLACK.mix(0.1))
        .light_line_style(TRANSPARENT)
        .draw()?;
    chart.draw_series([PathElement::new([(0.0, 0.5 - count), (0.0, 0.5)], BLACK)])?;
    for (user, (name, colour)) in users.into_iter().zip(COLOURS).enumerate() {
        let dot = |(row, (_, values)): (usize, &Dots)| {
            // Staggered, so that equal values hide none.
            let height = (1.0 - user as f64) * 0.2 - row as f64;
            Some(Circle::new((values[user]?.log2(), height), 5, colour.filled()))
        };
        let drawn = chart.draw_series(rows.iter().enumerate().filter_map(dot))?;
        drawn.label(name).legend(move |(x, y)| Circle::new((x + 10, y), 5, colour.filled()));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerRight)
        .background_style(WHITE)
        .border_style(BLACK)
        .label_font((FONT, 16))
        .draw()?;
    canvas.present()?;
    drop(chart);
    drop(canvas);
    Ok(svg)
}

/// The label at a logarithm.
fn tick(logarithm: &f64) -> String {
    ((logarithm.exp2() * 1e4).round() / 1e4).to_string()
}

/// Lines against size, with a band for each one's spread. `level` is a value to mark with a rule.
fn draw(title: &str, unit: &str, lines: &[Line], level: Option<f64>) -> Result<String> {
    let points = || lines.iter().flat_map(|line| &line.points);
    let x = |size: u64| (size as f64).log2();
    let (left, right) = ends(points().map(|(size, _)| x(*size)));
    let (bottom, top) = ends(points().flat_map(|(_, spread)| [spread.low, spread.high]).chain(level));
    // The room at the top is for the legend.
    let (left, right, bottom, top) =
        (left - 0.5, right + 0.5, bottom / 1.2, top * (top / bottom).powf(0.33) * 1.2);
    let sizes = points().map(|(size, _)| x(*size).round()).collect::<Vec<_>>();

    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, (800, 460)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption(title, (FONT, 22))
        .margin(14)
        .x_label_area_size(46)
        .y_label_area_size(72)
        .build_cartesian_2d(
            Axis::new(left..right, apart(sizes)),
            Axis::new(bottom.log2()..top.log2(), round(bottom, top)),
        )?;
    chart
        .configure_mesh()
        .x_desc("message size")
        .y_desc(unit)
        .x_label_formatter(&|x| size_name(x.exp2().round() as u64))
        .y_label_formatter(&tick)
        .label_style((FONT, 15))
        .bold_line_style(BLACK.mix(0.1))
        .light_line_style(TRANSPARENT)
        .draw()?;
    chart.draw_series(level.map(|y| PathElement::new([(left, y.log2()), (right, y.log2())], BLACK)))?;

    for (Line { name, points }, colour) in lines.iter().zip(COLOURS) {
        let along =
            |y: fn(&Spread) -> f64| points.iter().map(move |(size, spread)| (x(*size), y(spread).log2()));
        let band: Vec<_> = along(|spread| spread.low).chain(along(|spread| spread.high).rev()).collect();
        chart.draw_series([Polygon::new(band, colour.mix(0.15))])?;
        let style = colour.filled().stroke_width(2);
        let drawn = chart.draw_series(LineSeries::new(along(|spread| spread.median), style).point_size(3))?;
        drawn.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).label_font((FONT, 16)).draw()?;
    canvas.present()?;
    drop(chart);
    drop(canvas);
    Ok(svg)
}

fn ends(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)))
}

/// Those of the positions whose labels do not collide.
fn apart(mut positions: Vec<f64>) -> Vec<f64> {
    positions.sort_by(f64::total_cmp);
    let gap = (positions[positions.len() - 1] - positions[0]) / 12.0;
    positions.dedup_by(|next, kept| *next - *kept <= gap);
    positions
}

/// The logarithms of round values from `bottom` to `top`.
fn round(bottom: f64, top: f64) -> Vec<f64> {
    let steps: &[f64] = match top / bottom {
        ..10.0 => &[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0],
        ..2000.0 => &[1.0, 2.0, 5.0],
        _ => &[1.0],
    };
    let values = (-4..8).flat_map(|power| steps.iter().map(move |step| step * 10_f64.powi(power)));
    values.filter(|value| (bottom..top).contains(value)).map(f64::log2).collect()
}

/// A linear range with chosen ticks.
struct Axis {
    range: plotters::coord::types::RangedCoordf64,
    ticks: Vec<f64>,
}

impl Axis {
    fn new(range: std::ops::Range<f64>, ticks: Vec<f64>) -> Self {
        Self { range: range.into(), ticks }
    }
}

impl Ranged for Axis {
    type FormatOption = plotters::coord::ranged1d::DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, limit: (i32, i32)) -> i32 {
        self.range.map(value, limit)
    }

    fn key_points<Hint>(&self, _: Hint) -> Vec<f64> {
        self.ticks.clone()
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.range.range()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sweep::tests::row;
    use crate::trial::Work;

    #[test]
    fn one_size_with_no_spread_still_has_both_axes() {
        let svg = figures(Provider::Shm, &[row(Work::Latency, 4096, [[2.0; 3]; 4])]).unwrap();
        for text in ["Latency on shm", "\n4 KiB\n", "\n2\n", "ferrofab", "libfabric", "UCX", "no library"] {
            assert!(svg.contains(text), "{text:?} is not in {svg}");
        }
    }
}
