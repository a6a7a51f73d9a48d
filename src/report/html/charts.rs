//! Charts over time. Each GPU has a strip of its own, so no colours need telling apart. The drawings stretch
//! to any width, and all words are HTML, so they stay legible on a phone.

use super::heat;
use crate::model::record::{GpuRecord, Record};
use crate::model::stat::known_max;
use crate::model::units;
use crate::report::content::gpus::watts;
use crate::report::content::steps;
use crate::report::content::timeline::{Axis, Series, Thinning, across};
use maud::{Markup, html};
use std::fmt::Write;

/// More are drawn as a heat map and as one mean.
const MOST_STRIPS: usize = 8;
const MOST_STEPS: usize = 12;
const MOST_EVENTS: usize = 40;
/// As many as a timeline has buckets at most.
const COLUMNS: usize = 180;

struct Chart {
    title: &'static str,
    /// What the area and the line show.
    legend: &'static str,
    area: (Series, Thinning),
    line: (Series, Thinning),
    scale: Scale,
}

enum Scale {
    Percent,
    Memory,
    Power,
}

const CHARTS: [Chart; 4] = [
    Chart {
        title: "GPU busy",
        legend: "area: mean; line: busiest second",
        area: (|timeline| &timeline.util_pct, Thinning::Mean),
        line: (|timeline| &timeline.util_peak_pct, Thinning::Peak),
        scale: Scale::Percent,
    },
    Chart {
        title: "SM and tensor activity",
        legend: "means over 30 s; area: SMs, the GPU's cores; line: tensor cores",
        area: (|timeline| &timeline.sm_active_pct, Thinning::Mean),
        line: (|timeline| &timeline.tensor_pct, Thinning::Mean),
        scale: Scale::Percent,
    },
    Chart {
        title: "GPU memory",
        legend: "line: peak",
        area: (|timeline| &timeline.memory_peak_mib, Thinning::Peak),
        line: (|timeline| &timeline.memory_peak_mib, Thinning::Peak),
        scale: Scale::Memory,
    },
    Chart {
        title: "Power",
        legend: "area: mean; line: peak",
        area: (|timeline| &timeline.power_w, Thinning::Mean),
        line: (|timeline| &timeline.power_peak_w, Thinning::Peak),
        scale: Scale::Power,
    },
];

pub fn all(record: &Record) -> Markup {
    let (axis, gpus) = (Axis::of(record), record.gpus.iter().collect::<Vec<_>>());
    let is_many = gpus.len() > MOST_STRIPS;
    let strips: Vec<(String, &[&GpuRecord])> = match is_many {
        true => vec![("all GPUs".into(), &gpus)],
        false => gpus.chunks(1).map(|gpu| (gpu[0].label(), gpu)).collect(),
    };
    html! {
        @if gpus.iter().any(|gpu| gpu.timeline.is_some()) {
            h2 { "Over time" }
            p.faint { "Time runs from the job's start. Hatching marks time that was not measured." }
            (happenings(record, axis))
            @if is_many { (heat::map(&gpus, axis)) }
            @for each in &CHARTS { (chart(each, &gpus, &strips, axis)) }
        }
    }
}

fn chart(chart: &Chart, gpus: &[&GpuRecord], strips: &[(String, &[&GpuRecord])], axis: Axis) -> Markup {
    let of = |gpus: &[&GpuRecord], (series, thinning): (Series, Thinning), joined| {
        across(gpus.iter().map(|gpu| axis.columns(gpu, series, thinning, COLUMNS)).collect(), joined)
    };
    let drawn: Vec<_> = strips
        .iter()
        .map(|(_, gpus)| (of(gpus, chart.area, Thinning::Mean), of(gpus, chart.line, chart.line.1)))
        .collect();
    let Some(highest) = known_max(drawn.iter().flat_map(|(area, line)| area.iter().chain(line)).copied()) else {
        return html! {};
    };
    let (top, show): (f64, fn(f64) -> String) = match chart.scale {
        Scale::Percent => (100.0, units::percent),
        Scale::Memory => {
            (known_max(gpus.iter().map(|gpu| gpu.figures.memory_mib.total)).unwrap_or(0.0).max(highest), units::memory)
        }
        Scale::Power => ((highest / 50.0).ceil() * 50.0, watts),
    };
    let height_rem = match strips.len() {
        1 => 6.0,
        2..=4 => 3.0,
        _ => 2.2,
    };
    let strip = |gpus: &[&GpuRecord], area: &[Option<f64>], line: &[Option<f64>]| {
        html! {
            div.plot {
                svg viewBox={ "0 0 " (COLUMNS) " 100" } preserveAspectRatio="none" role="img" aria-label=(chart.title) {
                    path.area d=(outline(area, top, true)) {}
                    path.line d=(outline(line, top, false)) {}
                }
                @for (from, to) in gaps(area, gpus, axis) { div.gap style=(placed(from, to)) {} }
                @for event in gpus.iter().flat_map(|gpu| &gpu.events).take(MOST_EVENTS) { (marker(axis.fraction(event.at))) }
            }
        }
    };
    html! {
        figure style={ "--height:" (height_rem) "rem" } {
            figcaption { (chart.title) span { " from 0 to " (show(top)) "; " (chart.legend) } }
            @for ((label, gpus), (area, line)) in strips.iter().zip(&drawn) { div.row { span { (label) } (strip(gpus, area, line)) } }
            (ruler(axis))
        }
    }
}

/// Steps from column to column, and breaks off where a value is unknown.
fn outline(values: &[Option<f64>], top: f64, is_filled: bool) -> String {
    let heights: Vec<Option<i64>> =
        values.iter().map(|value| value.map(|value| 100 - (100.0 * value / top.max(1.0)).round() as i64)).collect();
    let (mut path, mut x) = (String::new(), 0);
    for stretch in heights.chunk_by(|a, b| a.is_some() == b.is_some()) {
        if let Some(first) = stretch[0] {
            let _ = write!(path, "M{x} {}", if is_filled { 100 } else { first });
            for level in stretch.chunk_by(|a, b| a == b) {
                let _ = write!(path, "V{}h{}", level[0].unwrap_or(100), level.len());
            }
            path += if is_filled { "V100z" } else { "" };
        }
        x += stretch.len();
    }
    path
}

/// Unknown columns and, for one GPU, gaps too short to empty a column.
fn gaps(values: &[Option<f64>], gpus: &[&GpuRecord], axis: Axis) -> Vec<(f64, f64)> {
    let (mut gaps, mut x) = (Vec::new(), 0);
    for stretch in values.chunk_by(|a, b| a.is_some() == b.is_some()) {
        gaps.extend(
            stretch[0].is_none().then_some((x as f64 / COLUMNS as f64, (x + stretch.len()) as f64 / COLUMNS as f64)),
        );
        x += stretch.len();
    }
    if let [gpu] = gpus {
        gaps.extend(gpu.gaps.iter().map(|gap| (axis.fraction(gap.from), axis.fraction(gap.to))));
    }
    gaps
}

fn placed(from: f64, to: f64) -> String {
    format!("left:{:.1}%;width:{:.1}%", 100.0 * from, 100.0 * (to - from))
}

fn marker(at: f64) -> Markup {
    html! { div.event style=(format!("left:{:.1}%", 100.0 * at)) {} }
}

fn happenings(record: &Record, axis: Axis) -> Markup {
    let steps = steps::all_steps(record);
    let mut events: Vec<_> = record
        .gpus
        .iter()
        .flat_map(|gpu| &gpu.events)
        .take(MOST_EVENTS)
        .map(|event| (steps::event_name(event), event.at))
        .collect();
    events.sort();
    let bar = |step: &steps::Spread<&str>| html! { div.step style=(placed(axis.fraction(step.seen.from), axis.fraction(step.seen.to))) {} };
    let (first, rest) = steps.split_at(steps.len().min(MOST_STEPS));
    let mut distinct: Vec<_> = rest.iter().collect();
    distinct.dedup_by_key(|step| {
        [step.seen.from, step.seen.to].map(|time| (axis.fraction(time) * COLUMNS as f64) as usize)
    });
    html! {
        @if !steps.is_empty() || !events.is_empty() {
            figure {
                figcaption { "Steps and errors" }
                @for step in first { div.row { span { "step " (step.item) } div.plot { (bar(step)) } } }
                @if !rest.is_empty() { div.row { span { (rest.len()) " more" } div.plot { @for step in &distinct { (bar(step)) } } } }
                @for alike in events.chunk_by(|a, b| a.0 == b.0) {
                    div.row { span { (alike[0].0) } div.plot { @for (_, at) in alike { (marker(axis.fraction(*at))) } } }
                }
                (ruler(axis))
            }
        }
    }
}

pub fn ruler(axis: Axis) -> Markup {
    const UNITS: [(f64, &str, &[f64]); 4] = [
        (1.0, "s", &[1.0, 2.0, 5.0, 10.0, 20.0, 30.0]),
        (60.0, "m", &[1.0, 2.0, 5.0, 10.0, 20.0, 30.0]),
        (3600.0, "h", &[1.0, 2.0, 3.0, 6.0, 12.0]),
        (86_400.0, "d", &[1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0]),
    ];
    const MOST_TICKS: f64 = 6.0;
    let mut steps =
        UNITS.iter().flat_map(|(unit_s, name, counts)| counts.iter().map(move |count| (count * unit_s, *count, *name)));
    let (step_s, count, name) =
        steps.find(|(step_s, ..)| step_s * MOST_TICKS >= axis.length_s).unwrap_or((axis.length_s, 0.0, ""));
    // The last label must fit before the right edge.
    let ticks = (0..).map(f64::from).take_while(|tick| tick * step_s < 0.9 * axis.length_s);
    html! {
        div.row {
            span {}
            div.axis { @for tick in ticks { span style=(format!("left:{:.1}%", 100.0 * tick * step_s / axis.length_s)) { (tick * count) (name) } } }
        }
    }
}
