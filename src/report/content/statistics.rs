//! Every figure of a GPU or of a job, as `dcgmi stats` would list them and more.

use super::gpus::watts;
use super::{Table, known, plain};
use crate::model::record::{CardTotals, EnergySource, Figures, GpuRecord, Memory, Record, Spread, Utilization};
use crate::model::sample::Metric;
use crate::model::units::{self, percent};
use crate::model::word;
use std::collections::BTreeMap;

fn describe(metric: Metric) -> (&'static str, fn(f64) -> String) {
    let megahertz = |mhz| format!("{mhz:.0} MHz");
    let rate = |mib_s| units::memory(mib_s) + "/s";
    match metric {
        Metric::MemoryUtilPct => ("Memory-bandwidth utilization", percent),
        Metric::PowerW => ("Power", watts),
        Metric::TemperatureC => ("Temperature", |degrees| format!("{degrees:.0} C")),
        Metric::FanPct => ("Fan", percent),
        Metric::SmClockMhz => ("SM clock", megahertz),
        Metric::BusySmClockMhz => ("SM clock while busy", megahertz),
        Metric::MemoryClockMhz => ("Memory clock", megahertz),
        Metric::PowerFlagPct | Metric::ThermalFlagPct | Metric::HardwareFlagPct => ("Slowed", percent),
        Metric::SmActivePct => ("SM activity", percent),
        Metric::SmOccupancyPct => ("SM occupancy", percent),
        Metric::TensorPct => ("Tensor activity", percent),
        Metric::Fp64Pct => ("FP64 activity", percent),
        Metric::Fp32Pct => ("FP32 activity", percent),
        Metric::Fp16Pct => ("FP16 activity", percent),
        Metric::DramPct => ("DRAM bandwidth", percent),
        Metric::PcieRxMibS => ("PCIe, to the GPU", rate),
        Metric::PcieTxMibS => ("PCIe, from the GPU", rate),
        Metric::NvlinkRxMibS => ("NVLink, to the GPU", rate),
        Metric::NvlinkTxMibS => ("NVLink, from the GPU", rate),
    }
}

fn spreads(title: Option<String>, util: &Utilization, memory: &Memory, metrics: &BTreeMap<Metric, Spread>) -> Table {
    let row = |label: &str, spread: Spread, show: fn(f64) -> String| {
        [label.to_owned()]
            .into_iter()
            .chain([spread.mean, spread.min, spread.max].map(|value| known(value, show)))
            .collect::<Vec<_>>()
    };
    let first = [
        row("GPU utilization", Spread { mean: util.mean, min: util.min, max: util.max }, percent),
        row("Memory used", Spread { mean: memory.mean, min: None, max: memory.peak }, units::memory),
    ];
    let rest = metrics.iter().map(|(metric, spread)| row(describe(*metric).0, *spread, describe(*metric).1));
    Table::new(title, &["", ">mean", ">minimum", ">maximum"], first.into_iter().chain(rest))
}

fn pairs(rows: impl IntoIterator<Item = (&'static str, String)>) -> Table {
    Table::new(None, &["", ""], rows.into_iter().map(|(label, value)| vec![label.to_owned(), value]))
}

fn totals(figures: &Figures) -> Vec<(&'static str, String)> {
    let (throttle, util) = (&figures.throttle_pct, &figures.util_pct);
    let source = match figures.energy_source {
        Some(EnergySource::Counter) => " (the GPU's counter)",
        Some(EnergySource::Power) => " (power readings, integrated)",
        Some(EnergySource::Mixed) => " (partly power readings, integrated)",
        None => "",
    };
    let shares = [
        ("Utilization, median", util.median),
        ("Utilization, 95th percentile", util.p95),
        ("Utilization while active", util.active_mean),
        ("Time slowed by power", throttle.power),
        ("Time slowed by heat", throttle.thermal),
        ("Time slowed by hardware", throttle.hardware),
        ("Time slowed by reliability", throttle.reliability),
        ("Time slowed by board limit", throttle.board_limit),
        ("Time slowed by low utilization", throttle.low_utilization),
        ("Time slowed by sync boost", throttle.sync_boost),
    ];
    let counts = [
        ("Processes", figures.process_count),
        ("ECC errors, corrected", figures.ecc_errors.corrected),
        ("ECC errors, uncorrected", figures.ecc_errors.uncorrected),
        ("PCIe replays", figures.pcie_replays),
        ("XID errors", figures.xid_errors),
    ];
    [("Time measured", percent(figures.coverage_pct)), ("Energy", known(figures.energy_j, units::energy) + source)]
        .into_iter()
        .chain(shares.map(|(label, pct)| (label, known(pct, percent))))
        .chain(counts.map(|(label, count)| (label, plain(count))))
        .chain([("Health", known(figures.health, word))])
        .collect()
}

pub fn of_job(record: &Record) -> Vec<Table> {
    let (job, figures) = (&record.job, &record.summary.figures);
    let first = [("Start", known(job.started_at, units::local_time)), ("End", units::local_time(job.ended_at))];
    let mut means =
        spreads(Some("The job's GPUs together".into()), &figures.util_pct, &figures.memory_mib, &figures.metrics);
    means.notes.push("Means are for one GPU. A dash is a value that was not measured.".into());
    let node_row = |node: &crate::model::record::Node| {
        let [peak, limit] = [node.memory_peak_mib, node.memory_limit_mib].map(|mib| known(mib, units::memory));
        vec![
            node.name.clone(),
            plain(node.driver.as_ref()),
            known(node.cpus_used, units::number),
            plain(node.cpus),
            peak,
            limit,
        ]
    };
    let mut nodes = Table::new(
        None,
        &["node", "driver", ">CPUs busy", ">of", ">host memory", ">of"],
        record.nodes.iter().map(node_row),
    );
    nodes.notes = record
        .nodes
        .iter()
        .flat_map(|node| node.problems.iter().map(|problem| format!("{}: {problem}", node.name)))
        .collect();
    vec![means, pairs(first.into_iter().chain(totals(figures))), nodes]
}

pub fn gpu_title(gpu: &GpuRecord) -> String {
    format!("GPU {}{}", gpu.label(), gpu.name.as_ref().map(|name| format!(", {name}")).unwrap_or_default())
}

pub fn of_gpu(gpu: &GpuRecord) -> Vec<Table> {
    let (figures, activity) = (&gpu.figures, &gpu.activity);
    let span = gpu.timeline.as_ref().map(|timeline| timeline.span);
    let first = [
        ("Start", known(span.map(|span| span.from), units::local_time)),
        ("End", known(span.map(|span| span.to), units::local_time)),
    ];
    let idle = [
        ("Idle at the start", activity.idle_start_s),
        ("Idle in the middle", activity.idle_middle_s),
        ("Idle at the end", activity.idle_end_s),
    ];
    let idle = idle.map(|(label, seconds)| (label, known(seconds, units::duration)));
    let whole_card = |card: &CardTotals| {
        let mut table =
            spreads(Some("The whole card, with all its jobs".into()), &card.util_pct, &card.memory_mib, &card.metrics);
        table.notes.push(format!("The whole card's energy: {}.", known(card.energy_j, units::energy)));
        table
    };
    let own = spreads(Some(gpu_title(gpu)), &figures.util_pct, &figures.memory_mib, &figures.metrics);
    let tables = [own, pairs(first.into_iter().chain(idle).chain(totals(figures))), super::steps::process_loads(gpu)];
    tables.into_iter().chain(gpu.card.as_ref().map(whole_card)).collect()
}
