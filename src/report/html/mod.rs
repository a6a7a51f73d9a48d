//! The report as one page that needs no script and no network. maud escapes all text.

mod charts;
mod heat;

use super::content::overview::{self, Overview, Room};
use super::content::{Table, array, gpus, statistics, steps};
use crate::model::record::{Document, Record, Severity};
use crate::model::run::JobKind;
use crate::model::units::{percent, printable};
use crate::model::word;
use maud::{DOCTYPE, Markup, PreEscaped, html};

const MOST_ROWS: usize = 40;

pub fn render(document: &Document) -> String {
    let (overview, detail) = match document {
        Document::Job(record) => (overview::of(record, Room::Standing), job(record)),
        Document::Array(tasks) => {
            (array::overview(tasks), html! { @for each in array::tables(tasks, false) { (table(&each)) } })
        }
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (overview.title) }
                style { (PreEscaped(include_str!("style.css").replace('\n', ""))) }
            }
            body { (top(&overview)) (detail) }
        }
    };
    // The page may be printed to a terminal.
    printable(&page.into_string()) + "\n"
}

fn top(overview: &Overview) -> Markup {
    html! {
        h1 { (overview.title) }
        p.faint { (overview.context.join(" · ")) }
        p class={ "verdict " (overview.severity.map(word).unwrap_or_default()) } { (overview.verdict) }
        dl.gauges {
            @for gauge in &overview.gauges {
                div {
                    dt { (gauge.label) }
                    dd {
                        @if let Some(pct) = gauge.pct {
                            b { (percent(pct)) }
                            div.bar { div style={ "width:" (pct.clamp(0.0, 100.0).round()) "%" } {} }
                        }
                        (gauge.text)
                    }
                }
            }
        }
        @for (severity, message) in &overview.findings {
            p class={ "finding " (word(severity)) } { b { @if *severity == Severity::Warning { "Warning. " } @else { "Note. " } } (message) }
        }
        @for remark in &overview.remarks {
            p.faint {
                @match remark.strip_prefix("Help: ").filter(|url| url.starts_with("https://") || url.starts_with("http://")) {
                    Some(url) => { "Help: " a href=(url) { (url) } }
                    None => (remark),
                }
            }
        }
    }
}

fn job(record: &Record) -> Markup {
    let is_large = record.gpus.len() > gpus::MOST_ROWS;
    let mut first = if is_large { gpus::spread(record) } else { gpus::each(record) };
    first.notes.push(gpus::legend(&first));
    let happenings =
        [steps::events(record, MOST_ROWS), steps::steps(record, MOST_ROWS), steps::processes(record, MOST_ROWS)];
    let mut together = statistics::of_job(record);
    let nodes = together.pop().unwrap_or_default();
    html! {
        (charts::all(record))
        h2 { "GPUs" }
        (table(&first))
        @if is_large {
            details { summary { "Each GPU" } (table(&gpus::each(record))) }
        }
        @if record.job.kind != JobKind::Replay {
            details open[!is_large] { summary { "Which GPUs, on which nodes" } (table(&gpus::identities(record, true))) (table(&nodes)) }
            @if happenings.iter().any(|table| !table.rows.is_empty()) {
                h2 { "Steps and processes" }
                @for each in &happenings { (table(each)) }
            }
        }
        (table(&overview::earlier_attempts(record)))
        h2 { "All figures" }
        (side_by_side(together))
        @for gpu in record.gpus.iter().filter(|_| !is_large && record.gpus.len() > 1) {
            details { summary { (statistics::gpu_title(gpu)) } (side_by_side(statistics::of_gpu(gpu))) }
        }
    }
}

fn side_by_side(mut tables: Vec<Table>) -> Markup {
    tables[0].title = None;
    tables.iter_mut().for_each(|table| table.rows.truncate(MOST_ROWS));
    html! { div.sides { @for each in &tables { div { (table(each)) } } } }
}

fn table(table: &Table) -> Markup {
    html! {
        @if !table.rows.is_empty() {
            @if let Some(title) = &table.title { h3 { (title) } }
            div.scroll {
                table {
                    @if table.headings().any(|(heading, _)| !heading.is_empty()) {
                        tr { @for (heading, is_number) in table.headings() { th class=[is_number.then_some("n")] { (heading) } } }
                    }
                    @for row in &table.rows {
                        tr { @for (cell, (_, is_number)) in row.cells.iter().zip(table.headings()) { td class=[is_number.then_some("n")] { (cell) } } }
                    }
                }
            }
            @for note in &table.notes { p.faint { (note) } }
        }
    }
}
