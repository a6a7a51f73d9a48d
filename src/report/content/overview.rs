//! The top of a report: whose job, the verdict, the main figures and the findings.

use super::{Table, known, short_model};
use crate::analysis::findings;
use crate::model::record::{Brief, EnergySource, Finding, Job, Record, Severity, State};
use crate::model::run::JobKind;
use crate::model::stat::known_sum;
use crate::model::units::{self, percent};

const FEW_FINDINGS: usize = 3;

pub struct Overview {
    pub title: String,
    pub context: Vec<String>,
    pub verdict: String,
    /// `None` if all is well.
    pub severity: Option<Severity>,
    pub gauges: Vec<Gauge>,
    pub findings: Vec<(Severity, String)>,
    pub remarks: Vec<String>,
}

pub struct Gauge {
    pub label: &'static str,
    pub pct: Option<f64>,
    pub text: String,
}

pub fn title(job: &Job) -> String {
    let name = job.name.as_ref().map(|name| format!(" \"{name}\"")).unwrap_or_default();
    let reference = job.reference().to_string();
    match job.kind {
        JobKind::Replay => format!("Replay of{name}"),
        JobKind::Command => format!("Command{name} ({reference})"),
        _ if reference == job.id => format!("Job {reference}{name}"),
        _ => format!("Job {reference} (id {}){name}", job.id),
    }
}

pub fn owner(job: &Job) -> Option<String> {
    Some([&job.user, &job.account].into_iter().flatten().cloned().collect::<Vec<_>>().join(" / "))
        .filter(|owner| !owner.is_empty())
}

/// Says nothing of a job that merely ended: Slurm tells a node the same of success, cancellation and time-out.
pub fn outcome(job: &Job) -> Option<String> {
    match (job.state, job.signal, job.exit_code) {
        (State::Running, ..) => Some("still running".into()),
        _ if job.slurm_state.is_some() && job.state != State::Failed => job.slurm_state.clone(),
        (State::Requeued, ..) => Some("requeued".into()),
        (_, Some(signal), _) => Some(format!("killed by signal {signal}")),
        (_, _, Some(code)) if code != 0 => Some(format!("failed with exit code {code}")),
        _ => None,
    }
}

/// Which findings a report has room for.
#[derive(Clone, Copy, PartialEq)]
pub enum Room {
    Few,
    /// All that do not merely follow from another.
    Standing,
    All,
}

pub fn of(record: &Record, room: Room) -> Overview {
    let job = &record.job;
    let standing: Vec<&Finding> =
        record.findings.iter().filter(|finding| room == Room::All || finding.follows_from.is_none()).collect();
    let shown = &standing[..standing.len().min(if room == Room::Few { FEW_FINDINGS } else { usize::MAX })];
    let attempt = (job.attempt > 0).then(|| format!("run {}", job.attempt + 1));
    let nodes = (job.kind != JobKind::Replay).then(|| job.node_list.clone());
    let mut remarks = Vec::new();
    if job.kind == JobKind::Replay {
        remarks.push(
            "This is a replay of workloads recorded on a real H100, looped if need be. No GPU was read here.".into(),
        );
    }
    if shown.len() < standing.len() {
        let codes: Vec<&str> = standing[shown.len()..].iter().map(|finding| finding.code.as_str()).collect();
        remarks.push(format!("Also found: {}. See them with --verbose.", codes.join(", ")));
    }
    if !record.earlier_attempts.is_empty() {
        let sum = |value: fn(&Brief) -> Option<f64>| record.earlier_attempts.iter().map(value).sum::<Option<f64>>();
        remarks.push(format!(
            "Requeued: {} took {} and {}, {} of them idle. The figures here are of the last run.",
            units::count(record.earlier_attempts.len(), "earlier run"),
            sum(|brief| brief.job.elapsed_s).map_or("an unknown time".into(), units::duration),
            sum(|brief| brief.summary.gpu_hours).map_or("unknown GPU time".into(), units::gpu_time),
            sum(|brief| brief.summary.idle_gpu_hours).map_or("an unknown part".into(), units::gpu_time),
        ));
    }
    if let Some(het) = job.het {
        remarks.push(format!(
            "This is one component of heterogeneous job {0}; each has its own report ({0}+0, {0}+1).",
            het.job_id
        ));
    }
    remarks.extend(record.site.help_url.as_ref().filter(|_| !shown.is_empty()).map(|url| format!("Help: {url}")));
    let (verdict, severity) = verdict(record, standing.first().copied());
    Overview {
        title: title(job),
        context: [owner(job), nodes, job.elapsed_s.map(units::duration), attempt, outcome(job)]
            .into_iter()
            .flatten()
            .collect(),
        verdict,
        severity,
        gauges: gauges(record),
        findings: shown.iter().map(|finding| (finding.severity, finding.message.clone())).collect(),
        remarks,
    }
}

fn verdict(record: &Record, first: Option<&Finding>) -> (String, Option<Severity>) {
    let (job, summary) = (&record.job, &record.summary);
    let so_far = if job.state == State::Running { " so far" } else { "" };
    let remark = |said: String| (said, Some(Severity::Note));
    let (said, severity) = match (first, summary.figures.util_pct.mean) {
        (Some(finding), _) => {
            let part =
                (1..summary.gpus).contains(&finding.gpus).then(|| format!("{} of {} GPUs", finding.gpus, summary.gpus));
            let weight = (finding.severity == Severity::Note).then(|| "only a note".to_owned());
            let aside =
                part.into_iter().chain(weight).reduce(|a, b| format!("{a}; {b}")).map(|aside| format!(" ({aside})"));
            (format!("{}{}", findings::headline(&finding.code), aside.unwrap_or_default()), Some(finding.severity))
        }
        (None, None) if summary.figures.coverage_pct == 0.0 => remark("nothing has been measured yet".into()),
        (None, None) => remark("nothing wrong was found, but utilization could not be measured".into()),
        (None, Some(pct)) if pct < record.site.thresholds.low_utilization_pct => {
            remark(format!("only {} busy, from idle time before and after the work", percent(pct)))
        }
        (None, Some(pct)) if job.state == State::Failed => {
            remark(format!("the job failed; until then its GPU use was healthy, {} busy", percent(pct)))
        }
        (None, Some(pct)) => (format!("healthy GPU use, {} busy; nothing to change", percent(pct)), None),
    };
    (format!("Verdict{so_far}: {said}."), severity)
}

/// `17.9 GPU-hours, 10.6 idle`, all in the unit that suits the first.
pub fn gpu_time_spent(gpu_hours: Option<f64>, idle: Option<f64>, unmeasured: Option<f64>) -> Option<String> {
    let (hours, unmeasured) = (gpu_hours?, unmeasured?);
    let part = |part: f64, word| format!(", {} {word}", units::gpu_time_number(part, hours));
    let idle = idle.filter(|_| unmeasured < 0.995 * hours).map(|idle| part(idle, "idle")).unwrap_or_default();
    let unmeasured = if unmeasured > 0.05 * hours { part(unmeasured, "unmeasured") } else { String::new() };
    Some(format!("{}{idle}{unmeasured}", units::gpu_time(hours)))
}

fn gauges(record: &Record) -> Vec<Gauge> {
    let (summary, figures) = (&record.summary, &record.summary.figures);
    let ratio = |part: Option<f64>, whole: Option<f64>| Some(100.0 * part? / whole.filter(|&whole| whole > 0.0)?);
    let of_total = |peak: f64, total: Option<f64>| {
        format!(
            "peak {}{}",
            units::memory(peak),
            total.map(|total| format!(" of {}", units::memory(total))).unwrap_or_default()
        )
    };
    let mut gauges = Vec::new();
    let mut add = |label, pct, text: Option<String>| gauges.extend(text.map(|text| Gauge { label, pct, text }));

    let spent = gpu_time_spent(summary.gpu_hours, summary.idle_gpu_hours, summary.unmeasured_gpu_hours);
    let busy = figures.util_pct.mean;
    add(
        "GPU busy",
        busy,
        Some(
            [busy.is_none().then(|| "not measured".into()), spent].into_iter().flatten().collect::<Vec<_>>().join("; "),
        ),
    );
    let memory = &figures.memory_mib;
    add("GPU memory", ratio(memory.peak, memory.total), memory.peak.map(|peak| of_total(peak, memory.total)));

    let measured = || record.nodes.iter().filter(|node| node.cpus_used.is_some());
    let (used, given) =
        (known_sum(measured().map(|node| node.cpus_used)), measured().map(|node| node.cpus).sum::<Option<u32>>());
    let of_given = given.map_or(" CPUs".into(), |given| format!(" of {}", units::count(given as usize, "CPU")));
    add("CPUs busy", ratio(used, given.map(f64::from)), used.map(|used| format!("{used:.1}{of_given}")));
    let fullness = |peak: Option<f64>, limit| ratio(peak, limit).or(peak.map(|peak| peak * 1e-9)).unwrap_or(-1.0);
    let memories = record.nodes.iter().map(|node| (node.memory_peak_mib, node.memory_limit_mib));
    let (peak, limit) = memories.max_by(|a, b| fullness(a.0, a.1).total_cmp(&fullness(b.0, b.1))).unwrap_or_default();
    add("Host memory", ratio(peak, limit), peak.map(|peak| of_total(peak, limit)));

    add("GPUs", None, Some(held(record)));
    // Also among the findings, but those may not all be shown, and every figure above depends on it.
    add("Nodes", None, (!record.is_complete()).then(|| findings::who_reported(record)));
    add("Energy", None, energy(record));
    let currency = record.site.rates.currency.as_ref().map(|currency| format!(" {currency}")).unwrap_or_default();
    add("Cost", None, summary.cost.map(|cost| format!("{cost:.2}{currency}")));
    gauges
}

fn held(record: &Record) -> String {
    let mut kinds: Vec<(String, usize)> = Vec::new();
    for gpu in record.allocated() {
        let model = gpu.name.as_deref().map_or("unidentified GPU", short_model);
        let kind = match gpu.share {
            _ if gpu.mig_instance.is_some() => model.into(),
            Some(share) if share < 1.0 => format!("{} of a shared {model}", percent(100.0 * share)),
            None if gpu.card.is_some() => format!("a part of a shared {model}"),
            _ => model.into(),
        };
        match kinds.iter_mut().find(|(other, _)| *other == kind) {
            Some((_, count)) => *count += 1,
            None => kinds.push((kind, 1)),
        }
    }
    let listed: Vec<String> = kinds.iter().map(|(kind, count)| format!("{count} x {kind}")).collect();
    if listed.is_empty() { "none identified".into() } else { listed.join(", ") }
}

fn energy(record: &Record) -> Option<String> {
    let figures = &record.summary.figures;
    let remarks = [
        record.summary.co2_kg.map(|kg| {
            if kg < 1.0 {
                format!("{} g of CO2", units::number(kg * 1e3))
            } else {
                format!("{} kg of CO2", units::number(kg))
            }
        }),
        (figures.energy_source == Some(EnergySource::Power)).then(|| "from power readings".into()),
        (figures.energy_source == Some(EnergySource::Mixed)).then(|| "partly from power readings".into()),
        record.allocated().any(|gpu| gpu.card.is_some()).then(|| "estimated share".into()),
        (figures.energy_coverage_pct < 95.0)
            .then(|| format!("for {} of the GPU time", percent(figures.energy_coverage_pct))),
    ];
    Some([Some(units::energy(figures.energy_j?))].into_iter().chain(remarks).flatten().collect::<Vec<_>>().join(", "))
}

pub fn earlier_attempts(record: &Record) -> Table {
    let row = |brief: &Brief| {
        vec![
            (brief.job.attempt + 1).to_string(),
            known(brief.job.started_at, units::local_time),
            known(brief.job.elapsed_s, units::duration),
            known(brief.summary.figures.util_pct.mean, percent),
            known(brief.summary.gpu_hours, units::number),
            brief.job.node_list.clone(),
        ]
    };
    Table::new(
        Some("Earlier runs".into()),
        &[">run", "start", ">length", ">busy", ">GPU-hours", "nodes"],
        record.earlier_attempts.iter().map(row),
    )
}
