//! Many GPUs' utilization at a glance. The shades differ in lightness, so they survive grey print.

use super::charts::ruler;
use crate::model::record::GpuRecord;
use crate::report::content::timeline::{Axis, Thinning, across};
use maud::{Markup, html};
use std::fmt::Write;

const COLUMNS: usize = 60;
/// Beyond this, neighbours share a row.
const MOST_ROWS: usize = 512;
const MOST_LABELS: usize = 16;
/// Each shade's upper bound.
const SHADES: [(f64, &str); 5] =
    [(2.0, "idle"), (25.0, "to 25%"), (50.0, "to 50%"), (75.0, "to 75%"), (f64::MAX, "more")];

pub fn map(gpus: &[&GpuRecord], axis: Axis) -> Markup {
    let gpus_a_row = gpus.len().div_ceil(MOST_ROWS);
    let rows: Vec<&[&GpuRecord]> = gpus.chunks(gpus_a_row).collect();
    let mut paths: [String; SHADES.len()] = Default::default();
    for (y, row) in rows.iter().enumerate() {
        let busy = across(row.iter().map(|gpu| axis.busy(gpu, COLUMNS)).collect(), Thinning::Mean);
        let shades: Vec<Option<usize>> =
            busy.iter().map(|pct| SHADES.iter().position(|(bound, _)| pct.is_some_and(|pct| pct < *bound))).collect();
        let mut x = 0;
        for run in shades.chunk_by(|a, b| a == b) {
            let _ = run[0].map(|shade| write!(paths[shade], "M{x} {y}h{}", run.len()));
            x += run.len();
        }
    }
    let height_px = rows.len() * (MOST_ROWS / rows.len()).min(16);
    let labelled = rows.iter().enumerate().step_by(rows.len().div_ceil(MOST_LABELS));
    html! {
        figure style={ "--height:" (height_px) "px" } {
            figcaption {
                "GPU busy, " @if gpus_a_row == 1 { "a row for each GPU" } @else { "a row for each " (gpus_a_row) " GPUs" }
                span { @for (shade, (_, name)) in SHADES.iter().enumerate() { " " i.key style={ "background:var(--heat" (shade) ")" } {} (name.replace(' ', "\u{a0}")) } }
            }
            div.row {
                div.rows { @for (y, row) in labelled { span style=(format!("top:{:.1}%", 100.0 * y as f64 / rows.len() as f64)) { (row[0].label()) } } }
                div.plot.heat {
                    svg viewBox={ "0 -0.5 " (COLUMNS) " " (rows.len()) } preserveAspectRatio="none" role="img" aria-label="GPU busy, by GPU and time" {
                        @for (shade, path) in paths.iter().enumerate() { path d=(path) style={ "stroke:var(--heat" (shade) ")" } {} }
                    }
                }
            }
            (ruler(axis))
        }
    }
}
