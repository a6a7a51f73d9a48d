//! The tables of `jobs`, `usage` and `gpus`, for people.

use super::Style;
use super::content::overview::gpu_time_spent;
use super::content::{Table, known, plain};
use super::text::page::{BOLD, PLAIN, Page, WIDTH};
use crate::analysis::findings;
use crate::analysis::usage::Total;
use crate::model::job_row;
use crate::model::units::{self, number, percent};
use crate::model::value::Value;

/// Lists of many jobs are read in a wide window.
const LIST_WIDTH: usize = 120;

pub type Group = (Vec<String>, Total);

pub fn wide(columns: &[&'static str], rows: Vec<Vec<String>>, notes: Vec<String>, style: Style) -> String {
    let mut page = Page::new(style);
    page.table_within(&Table::new(None, columns, rows), LIST_WIDTH);
    page.blank();
    notes.iter().for_each(|note| page.note(note));
    page.finish().trim_end().to_owned() + "\n"
}

pub const JOB_COLUMNS: [&str; 11] =
    ["job", "name", "user", "start", ">length", ">GPUs", ">busy", ">GPU-h", ">idle", "state", "finding"];

/// From a row in the order of [`job_row::names`]. Of several findings it names one that was sought, else the first.
pub fn job_cells(row: &[Value], sought_findings: &[String]) -> Vec<String> {
    let cell =
        |name: &str| &row[job_row::names().iter().position(|column| *column == name).expect("a column of the job row")];
    let pair = |first, second, between| Some(format!("{}{between}{}", cell(first).integer()?, cell(second).integer()?));
    let id = pair("array_job_id", "array_task_id", '_').or_else(|| pair("het_job_id", "het_offset", '+'));
    let minute = |unix_s: f64| {
        units::local_time(units::unix_time((unix_s * 1e3) as i64)).rsplit_once(':').unwrap_or_default().0.to_owned()
    };
    let codes: Vec<&str> = cell("findings").text().unwrap_or_default().split_whitespace().collect();
    let named = codes.iter().find(|code| sought_findings.iter().any(|sought| sought == *code)).or(codes.first());
    let more = if codes.len() > 1 { format!(" +{}", codes.len() - 1) } else { String::new() };
    vec![
        id.unwrap_or_else(|| plain(cell("job_id").text())),
        plain(cell("job_name").text()),
        plain(cell("user_name").text()),
        known(cell("started_at").real(), minute),
        known(cell("elapsed_s").real(), units::duration),
        plain(cell("gpus").integer()),
        known(cell("util_mean_pct").real(), percent),
        known(cell("gpu_hours").real(), number),
        known(cell("idle_gpu_hours").real(), number),
        plain(cell("state").text()),
        format!("{}{more}", named.unwrap_or(&"")),
    ]
}

pub const TOTAL_COLUMNS: [&str; 9] = [
    "jobs",
    "gpu_hours",
    "busy_gpu_hours",
    "idle_gpu_hours",
    "unmeasured_gpu_hours",
    "util_mean_pct",
    "energy_j",
    "cost",
    "jobs_without_hours",
];

pub fn total_values(total: &Total) -> [Value<'static>; 9] {
    let kept = |value: Option<f64>, decimals| value.map(|value| units::rounded(value, decimals)).into();
    let hours = |hours: f64| kept((total.jobs > total.jobs_without_hours).then_some(hours), 6);
    [
        total.jobs.into(),
        hours(total.gpu_hours),
        hours(total.busy_gpu_hours),
        hours(total.idle_gpu_hours),
        hours(total.unmeasured_gpu_hours()),
        kept(total.busy_pct(), 2),
        kept(total.energy_j, 0),
        kept(total.cost, 4),
        total.jobs_without_hours.into(),
    ]
}

fn totals_table(title: Option<String>, keys: &[&'static str], groups: &[Group], overall: &Total) -> Table {
    let row = |(labels, total): &Group| {
        let labels = labels.iter().map(|label| if label.is_empty() { "(none)".into() } else { label.clone() });
        let hours = total_values(total).into_iter().skip(1).take(4).map(|hours| known(hours.real(), number));
        let cost = overall.cost.map(|_| known(total.cost, |cost| format!("{cost:.2}")));
        let rest = [known(total.busy_pct(), percent), known(total.energy_j, units::energy)];
        labels.chain([total.jobs.to_string()]).chain(hours).chain(rest).chain(cost).collect::<Vec<_>>()
    };
    let figures = [">jobs", ">GPU-hours", ">busy", ">idle", ">unmeasured", ">busy %", ">energy", ">cost"];
    let columns = [keys, &figures[..figures.len() - usize::from(overall.cost.is_none())]].concat();
    Table::new(title, &columns, groups.iter().map(row))
}

fn uncounted_note(overall: &Total) -> Option<String> {
    (overall.jobs_without_hours > 0).then(|| {
        format!(
            "The GPU-hours of {} are unknown, and not counted.",
            units::count(overall.jobs_without_hours as usize, "job")
        )
    })
}

pub fn usage(period: &str, keys: &[&'static str], mut groups: Vec<Group>, overall: &Total, style: Style) -> String {
    let mut page = Page::new(style);
    page.paragraph(&[], BOLD, &format!("GPU use {period}, the most idle first"));
    groups.push(((0..keys.len()).map(|at| if at == 0 { "(all)" } else { " " }.to_owned()).collect(), *overall));
    let mut table = totals_table(None, keys, &groups, overall);
    table.notes.extend(uncounted_note(overall));
    table
        .notes
        .extend(keys.contains(&"finding").then(|| "A job counts in full under each of its findings.".to_owned()));
    page.table_within(&table, LIST_WIDTH);
    page.finish()
}

/// One user's period, in 80 columns.
pub struct Digest<'a> {
    pub user: &'a str,
    pub period: &'a str,
    pub overall: Total,
    pub by_finding: Vec<Group>,
    /// In the order of [`job_row::names`].
    pub idlest_jobs: Vec<Vec<Value<'static>>>,
}

impl Digest<'_> {
    pub fn render(&self, style: Style) -> String {
        let (mut page, total) = (Page::new(style), &self.overall);
        page.paragraph(&[], BOLD, &format!("GPU use of {} {}", self.user, self.period));
        page.blank();
        let spent =
            gpu_time_spent(Some(total.gpu_hours), Some(total.idle_gpu_hours), Some(total.unmeasured_gpu_hours()));
        let lines = [
            ("Jobs", Some(total.jobs.to_string())),
            ("GPU time", spent.filter(|_| total.jobs > total.jobs_without_hours)),
            ("GPU busy", total.busy_pct().map(|pct| format!("{} of the measured time", percent(pct)))),
            ("Energy", total.energy_j.map(units::energy)),
            ("Cost", total.cost.map(|cost| format!("{cost:.2}"))),
        ];
        for (label, text) in lines.iter().filter_map(|(label, text)| Some((label, text.as_ref()?))) {
            page.paragraph(&[(PLAIN, &format!("  {label:<10}"))], PLAIN, text);
        }
        uncounted_note(total).inspect(|note| page.note(note));
        let found = self.by_finding.iter().filter(|(labels, _)| !labels[0].is_empty()).take(5);
        let row = |(labels, total): &Group| {
            vec![findings::headline(&labels[0]).to_owned(), total.jobs.to_string(), number(total.idle_gpu_hours)]
        };
        page.table(&Table::new(Some("What was found".into()), &["", ">jobs", ">their idle GPU-hours"], found.map(row)));
        const SHOWN: [usize; 6] = [0, 1, 4, 6, 8, 10];
        let cells = |row: &Vec<Value>| {
            let all = job_cells(row, &[]);
            SHOWN.map(|column| all[column].clone()).to_vec()
        };
        let mut jobs = Table::new(
            Some("The jobs with the most idle GPU-hours".into()),
            &SHOWN.map(|column| JOB_COLUMNS[column]),
            self.idlest_jobs.iter().map(cells),
        );
        jobs.notes.extend(
            jobs.rows.first().map(|row| format!("For a job's report and advice: gpueff report {}", row.cells[0])),
        );
        page.table_within(&jobs, WIDTH);
        page.finish()
    }
}
