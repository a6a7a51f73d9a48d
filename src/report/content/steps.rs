//! Steps, processes and errors: what happened on which GPU, and when.

use super::timeline::Axis;
use super::{Row, Table, known, plain};
use crate::model::hostlist;
use crate::model::process::ProcessKind;
use crate::model::record::{EventRecord, GpuRecord, ProcessRecord, Record, Span};
use crate::model::stat::known_max;
use crate::model::units::{self, percent};
use std::collections::BTreeMap;

/// A step or a process, over all the GPUs that it was on.
pub struct Spread<'a, T> {
    pub item: T,
    pub seen: Span,
    gpus: Vec<(&'a GpuRecord, Span)>,
    /// On any one GPU.
    peak_mib: Option<f64>,
}

fn gather<'a, K: Ord, T>(
    sightings: impl Iterator<Item = (K, T, &'a GpuRecord, Span, Option<f64>)>,
) -> Vec<Spread<'a, T>> {
    let mut found: BTreeMap<K, Spread<T>> = BTreeMap::new();
    for (key, item, gpu, seen, peak_mib) in sightings {
        let spread = found.entry(key).or_insert(Spread { item, seen, gpus: Vec::new(), peak_mib });
        (spread.seen, spread.peak_mib) = (spread.seen.union(seen), known_max([spread.peak_mib, peak_mib]));
        spread.gpus.push((gpu, seen));
    }
    let mut found: Vec<_> = found.into_values().collect();
    found.sort_by_key(|spread| spread.seen.from);
    found
}

impl<T> Spread<'_, T> {
    fn row(&self, first_cells: Vec<String>, axis: Axis) -> Row {
        let labels: Vec<String> = self.gpus.iter().map(|(gpu, _)| gpu.label()).collect();
        let listed = hostlist::compress(&labels);
        let gpus = if labels.len() > 1 && listed.len() > 24 { format!("{} GPUs", labels.len()) } else { listed };
        let rest = [
            gpus,
            units::duration(axis.seconds(self.seen.from)),
            units::duration(self.seen.seconds()),
            known(self.peak_mib, units::memory),
        ];
        Row { cells: first_cells.into_iter().chain(rest).collect(), strip: Some(axis.stretch(self.seen)) }
    }
}

pub fn all_steps(record: &Record) -> Vec<Spread<'_, &str>> {
    gather(record.gpus.iter().flat_map(|gpu| {
        gpu.steps.iter().map(move |step| (&step.step, step.step.as_str(), gpu, step.seen, step.peak_memory_mib))
    }))
}

fn note_the_rest(table: &mut Table, listed: usize, omitted: u64, noun: &str) {
    let unshown = listed - table.rows.len();
    table
        .notes
        .extend((unshown > 0).then(|| format!("{} not shown; --verbose lists them.", units::count(unshown, noun))));
    table.notes.extend((omitted > 0).then(|| {
        format!("{} counted, but too many to keep.", units::count(omitted as usize, &format!("more {noun}")))
    }));
}

pub fn steps(record: &Record, most_rows: usize) -> Table {
    let steps = all_steps(record);
    let rows = steps.iter().take(most_rows).map(|step| step.row(vec![step.item.into()], Axis::of(record)));
    let mut table = Table::new(None, &["step", "GPUs", ">start", ">length", ">memory"], rows);
    note_the_rest(&mut table, steps.len(), record.gpus.iter().map(|gpu| gpu.steps_omitted).sum(), "step");
    table.notes.extend(pattern(record, &steps));
    table
}

/// Says what is easily missed when steps were meant to run side by side, each on its own GPU.
fn pattern(record: &Record, steps: &[Spread<&str>]) -> Option<String> {
    /// Processes are listed about once a second, so one that follows another can seem to overlap it.
    const OVERLAP_S: f64 = 1.0;
    let overlap = |a: Span, b: Span| units::seconds_between(a.from.max(b.from), a.to.min(b.to)) > OVERLAP_S;
    if steps.len() < 2 || record.summary.gpus < 2 {
        return None;
    }
    let crowded = record.gpus.iter().find_map(|gpu| {
        let mut pairs =
            gpu.steps.iter().enumerate().flat_map(|(at, a)| gpu.steps[at + 1..].iter().map(move |b| (a, b)));
        let (a, b) = pairs.find(|(a, b)| overlap(a.seen, b.seen))?;
        Some(format!("Steps {} and {} ran on one GPU, {}, at the same time.", a.step, b.step, gpu.label()))
    });
    let in_turn =
        steps.windows(2).all(|pair| !overlap(pair[0].seen, pair[1].seen) && pair[0].seen.to <= pair[1].seen.to);
    let leave_some_idle = steps.iter().all(|step| step.gpus.len() < record.summary.gpus);
    crowded.or((in_turn && leave_some_idle).then(|| "The steps ran one after another, not side by side.".into()))
}

fn program(process: &ProcessRecord) -> String {
    let whose = match (process.own, &process.job_id, process.uid) {
        (Some(true), ..) => None,
        _ if process.service => Some("system".into()),
        (None, ..) => Some("owner unknown".into()),
        (_, Some(job), Some(uid)) => Some(format!("job {job}, uid {uid}")),
        (_, None, Some(uid)) => Some(format!("uid {uid}")),
        _ => Some("another's".to_owned()),
    };
    let kind = (process.kind == ProcessKind::Graphics).then(|| "graphics".to_owned());
    let remarks = whose.into_iter().chain(kind).map(|remark| format!("({remark})"));
    plain(process.name.clone().into_iter().chain(remarks).reduce(|a, b| format!("{a} {b}")))
}

pub fn processes(record: &Record, most_rows: usize) -> Table {
    let mut sightings = Vec::new();
    for gpu in &record.gpus {
        // A pid that a GPU lists twice was reused.
        let mut uses: BTreeMap<u32, u32> = BTreeMap::new();
        for process in &gpu.processes {
            let reuse = *uses.entry(process.pid).and_modify(|count| *count += 1).or_default();
            sightings.push((
                (&gpu.node, process.pid, reuse, &process.step),
                process,
                gpu,
                process.seen,
                process.peak_memory_mib,
            ));
        }
    }
    let processes = gather(sightings.into_iter());
    let row = |found: &Spread<&ProcessRecord>| {
        let step = found.item.step.as_ref().filter(|_| found.item.own == Some(true));
        Row {
            strip: None,
            ..found.row(vec![found.item.pid.to_string(), program(found.item), plain(step)], Axis::of(record))
        }
    };
    let columns = [">process", "program", "step", "GPUs", ">start", ">length", ">memory"];
    let mut table =
        Table::new(None, &columns, processes.iter().take(most_rows).map(row)).without_unknown(&["program", "step"]);
    note_the_rest(&mut table, processes.len(), record.gpus.iter().map(|gpu| gpu.processes_omitted).sum(), "process");
    table
}

pub fn process_loads(gpu: &GpuRecord) -> Table {
    let row = |process: &ProcessRecord| {
        let [busy, traffic] = [process.util_pct, process.memory_util_pct].map(|pct| known(pct, percent));
        vec![process.pid.to_string(), program(process), busy, traffic, known(process.peak_memory_mib, units::memory)]
    };
    Table::new(None, &[">process", "program", ">busy", ">memory traffic", ">memory"], gpu.processes.iter().map(row))
}

pub fn event_name(event: &EventRecord) -> String {
    event.code.map_or_else(
        || crate::model::word(event.kind).replace("gpu_", "GPU ").replace("xid", "XID"),
        |code| format!("XID {code}"),
    )
}

pub fn events(record: &Record, most_rows: usize) -> Table {
    let all: Vec<_> = record.gpus.iter().flat_map(|gpu| gpu.events.iter().map(move |event| (gpu, event))).collect();
    let mut table = Table::new(None, &["error", "GPU", "first at", ">times"], Vec::<Row>::new());
    for (gpu, event) in all.iter().take(most_rows) {
        table
            .rows
            .push(vec![event_name(event), gpu.label(), units::local_time(event.at), event.count.to_string()].into());
        let meaning = format!("{}: {}.", event_name(event), event.meaning);
        table.notes.extend((!table.notes.contains(&meaning)).then_some(meaning));
    }
    note_the_rest(&mut table, all.len(), 0, "error");
    table
}
