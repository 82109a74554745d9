//! What all plots share: colours that read on white and on GitHub's dark pages, the title, the legend and the axes.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use crate::report::text::{one_line, shortened};

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
pub type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

pub const WIDTH: u32 = 820;
/// The background stays transparent, so every colour has a contrast of 3 or more with both themes.
pub const INK: RGBColor = RGBColor(0x74, 0x7d, 0x88);
pub const BLUE: RGBColor = RGBColor(0x2f, 0x81, 0xf7);
pub const ORANGE: RGBColor = RGBColor(0xd9, 0x6c, 0x16);
pub const GREEN: RGBColor = RGBColor(0x14, 0x9a, 0x74);
const SERIES: [RGBColor; 8] = [
    BLUE,
    ORANGE,
    GREEN,
    RGBColor(0xc9, 0x56, 0xb0),
    RGBColor(0xa3, 0x8a, 0x00),
    RGBColor(0x89, 0x6b, 0xe8),
    RGBColor(0xe5, 0x48, 0x4d),
    INK,
];

pub fn colour(series: usize) -> RGBColor {
    SERIES[series % SERIES.len()]
}

pub fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

pub fn label(text: &str, most: usize) -> String {
    shortened(&one_line(text), most)
}

/// An SVG with a title and a legend above an area of `height` pixels, which `draw` fills.
pub fn draw(
    title: &str,
    legend: &[(String, RGBColor)],
    height: u32,
    draw: impl FnOnce(&Area) -> Result<()>,
) -> Result<String> {
    let (mut x, mut y, mut places) = (12, 36, Vec::new());
    for (name, colour) in legend {
        let name = label(name, 90);
        let width = 36 + 8 * name.chars().count() as i32;
        if x + width > WIDTH as i32 {
            (x, y) = (12, y + 20);
        }
        places.push((x, y, name, colour));
        x += width;
    }
    let top = if legend.is_empty() { 32 } else { y as u32 + 20 };
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (WIDTH, top + height)).into_drawing_area();
        root.draw_text(&label(title, 100), &font(19), (12, 8))?;
        for (x, y, name, colour) in places {
            root.draw(&Circle::new((x + 5, y + 6), 5, colour.filled()))?;
            root.draw_text(&name, &font(16), (x + 16, y))?;
        }
        draw(&root.margin(top, 0, 0, 0))?;
        root.present()?;
    }
    Ok(svg)
}

/// A range that holds the values, with some air.
pub fn around(values: impl IntoIterator<Item = f64>) -> Range<f64> {
    let (low, high) =
        values.into_iter().fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
    let (low, high) = if low <= high { (low.clamp(-1e9, 1e9), high.clamp(-1e9, 1e9)) } else { (0.0, 1.0) };
    let air = (0.08 * (high - low)).max(1e-3);
    low - air..high + air
}

pub fn from_zero(values: impl IntoIterator<Item = f64>) -> Range<f64> {
    0.0..around(values.into_iter().chain([0.0])).end
}

/// A tick's value without rounding noise.
pub fn tick(value: f64) -> String {
    ((value * 1e4).round() / 1e4 + 0.0).to_string()
}

pub fn percent_tick(value: f64) -> String {
    format!("{}{}%", if value > 1e-6 { "+" } else { "" }, tick(value))
}

pub enum Across<'a> {
    /// Evenly spaced, at 0, 1, 2 and so on.
    Names(&'a [String]),
    Numbers(Range<f64>),
}

pub fn axes<'a, 'b>(
    area: &'a Area<'b>,
    (across, x_name): (Across, &str),
    (up, y_name): (Range<f64>, &str),
    y_tick: fn(f64) -> String,
) -> Result<Chart<'a, 'b>> {
    let (range, ticks) = match &across {
        Across::Names(names) => (-0.5..names.len() as f64 - 0.5, names.len().clamp(2, 24)),
        Across::Numbers(range) => (range.clone(), 10),
    };
    let x_tick = |x: &f64| match &across {
        Across::Names(names) if *x > -0.01 && (x - x.round()).abs() < 0.01 => {
            names.get(x.round() as usize).map_or(String::new(), |name| label(name, 90 / ticks))
        }
        Across::Names(_) => String::new(),
        Across::Numbers(_) => tick(*x),
    };
    let mut chart = ChartBuilder::on(area)
        .margin(8)
        .margin_right(20)
        .x_label_area_size(44)
        .y_label_area_size(76)
        .build_cartesian_2d(range, up)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .bold_line_style(INK.mix(0.25))
        .axis_style(INK)
        .label_style(font(15))
        .axis_desc_style(font(16))
        .x_labels(ticks)
        .y_labels(7)
        .x_label_formatter(&x_tick)
        .y_label_formatter(&|y| y_tick(*y))
        .x_desc(label(x_name, 60))
        .y_desc(y_name)
        .draw()?;
    Ok(chart)
}

/// The nearest point on the chart. One far outside would overflow the pixel coordinates.
pub fn inside(chart: &Chart, (x, y): (f64, f64)) -> (f64, f64) {
    let (across, up) = (chart.x_range(), chart.y_range());
    (x.max(across.start).min(across.end), y.max(up.start).min(up.end))
}

pub fn line(
    chart: &mut Chart,
    points: impl IntoIterator<Item = (f64, f64)>,
    style: impl Into<ShapeStyle>,
) -> Result<()> {
    let points: Vec<_> = points.into_iter().map(|point| inside(chart, point)).collect();
    chart.draw_series([PathElement::new(points, style)])?;
    Ok(())
}

pub fn dot(chart: &mut Chart, point: (f64, f64), colour: RGBColor) -> Result<()> {
    let point = inside(chart, point);
    chart.draw_series([Circle::new(point, 4, colour.filled())])?;
    Ok(())
}
