//! The report for a terminal or a mail.

pub mod page;

use super::content::overview::{self, Gauge, Overview, Room};
use super::content::{array, gpus, statistics, steps};
use super::{Detail, Style};
use crate::model::record::{Document, Record, Severity};
use crate::model::run::JobKind;
use crate::model::units::percent;
use anstyle::AnsiColor;
use page::{BOLD, PLAIN, Page, WIDTH, shortened};

const BAR_WIDTH: usize = 20;
const USUAL_ROWS: usize = 8;
const LONGEST_CONTEXT: usize = 40;

pub fn render(document: &Document, style: Style) -> String {
    let (mut page, is_verbose) = (Page::new(style), style.detail == Detail::Verbose);
    match document {
        Document::Job(record) => {
            write_overview(&mut page, &overview::of(record, if is_verbose { Room::All } else { Room::Few }));
            if style.detail != Detail::Summary {
                write_detail(&mut page, record, is_verbose);
            }
        }
        Document::Array(tasks) => {
            write_overview(&mut page, &array::overview(tasks));
            array::tables(tasks, is_verbose).iter().for_each(|table| page.table(table));
        }
    }
    page.finish()
}

fn ink(severity: Option<Severity>) -> anstyle::Style {
    let colour = match severity {
        Some(Severity::Warning) => AnsiColor::Red,
        Some(Severity::Note) => AnsiColor::Yellow,
        None => AnsiColor::Green,
    };
    colour.on_default().bold()
}

fn write_overview(page: &mut Page, overview: &Overview) {
    let context = overview.context.iter().map(|part| shortened(part, LONGEST_CONTEXT));
    let heading = [shortened(&overview.title, WIDTH)].into_iter().chain(context).collect::<Vec<_>>();
    page.paragraph(&[], BOLD, &heading.join("   "));
    page.paragraph(&[], ink(overview.severity), &overview.verdict);
    page.blank();
    for Gauge { label, pct, text } in &overview.gauges {
        let bar = pct.map(|pct| format!("{} {:>5}  ", page.bar(pct, BAR_WIDTH), percent(pct))).unwrap_or_default();
        page.paragraph(&[(PLAIN, &format!("  {label:<12}{bar}"))], PLAIN, text);
    }
    for (severity, message) in &overview.findings {
        page.blank();
        page.paragraph(
            &[(ink(Some(*severity)), if *severity == Severity::Warning { "! " } else { "* " })],
            PLAIN,
            message,
        );
    }
    if !overview.remarks.is_empty() {
        page.blank();
        overview.remarks.iter().for_each(|remark| page.note(remark));
    }
}

fn write_detail(page: &mut Page, record: &Record, is_verbose: bool) {
    if record.gpus.len() > gpus::MOST_ROWS && !is_verbose {
        return page.table(&gpus::spread(record));
    }
    let mut each = gpus::each(record);
    each.notes.push(gpus::legend(&each));
    page.table(&each);
    page.table(&gpus::now(record));
    let most_rows = if is_verbose { usize::MAX } else { USUAL_ROWS };
    page.table(&steps::events(record, most_rows));
    page.table(&steps::steps(record, most_rows));
    if record.job.kind != JobKind::Replay {
        page.table(&steps::processes(record, most_rows));
        page.table(&gpus::identities(record, is_verbose));
    }
    if is_verbose {
        page.table(&overview::earlier_attempts(record));
        let tables = statistics::of_job(record).into_iter().chain(record.gpus.iter().flat_map(statistics::of_gpu));
        tables.for_each(|table| page.table(&table));
    }
}
