//! A node's held GPUs as a textfile for node_exporter. An unknown value has no series.

use crate::model::record::{GpuRecord, Latest, Record};
use crate::model::units::printable;
use chrono::{DateTime, Utc};
use std::collections::BTreeMap;
use std::fmt::Write;

const MIB: f64 = 1_048_576.0;

type Gauge = (&'static str, &'static str, fn(&GpuRecord, Latest) -> Option<f64>);

const OF_GPUS: [Gauge; 5] = [
    ("gpu_utilization_ratio", "Share of the last interval in which a kernel ran.", |_, now| {
        Some(now.util_pct? / 100.0)
    }),
    ("gpu_memory_used_bytes", "Peak memory in use in the last interval.", |_, now| Some(now.memory_mib? * MIB)),
    ("gpu_memory_total_bytes", "The GPU's memory.", |gpu, _| Some(gpu.figures.memory_mib.total? * MIB)),
    ("gpu_power_watts", "Mean power in the last interval.", |_, now| now.power_w),
    ("gpu_temperature_celsius", "Mean temperature in the last interval.", |_, now| now.temperature_c),
];

const OF_JOBS: [Gauge; 3] = [
    ("job_gpu_utilization_ratio", "The job's use of what it holds, in the last interval.", |gpu, now| {
        Some(gpu.of_share(now.util_pct?) / 100.0)
    }),
    ("job_gpu_memory_used_bytes", "The job's peak memory in the last interval.", |_, now| Some(now.memory_mib? * MIB)),
    ("job_gpu_idle_seconds", "Time since the job last worked on the GPU.", |gpu, _| gpu.idle_now_s()),
];

fn labels(pairs: &[(&str, &str)]) -> String {
    let quoted = pairs
        .iter()
        .map(|(name, value)| format!("{name}=\"{}\"", printable(value).replace('\\', "\\\\").replace('"', "\\\"")));
    format!("{{{}}}", quoted.collect::<Vec<_>>().join(","))
}

fn family(text: &mut String, name: &str, help: &str, series: impl IntoIterator<Item = (String, f64)>) {
    let _ = writeln!(text, "# HELP gpueff_{name} {help}\n# TYPE gpueff_{name} gauge");
    // Tenants of one card would repeat its series.
    for (labels, value) in series.into_iter().collect::<BTreeMap<_, _>>() {
        let _ = writeln!(text, "gpueff_{name}{labels} {value}");
    }
}

pub fn render(running: &[Record], backlog: i64, now: DateTime<Utc>, has_job_labels: bool) -> String {
    let mut text = String::new();
    for (name, help, value) in [
        ("sampler_heartbeat_timestamp_seconds", "When the sampler last wrote this file.", now.timestamp() as f64),
        (
            "running_jobs",
            "Jobs being recorded. At 0 the sampler may exit, and its heartbeat stops.",
            running.len() as f64,
        ),
        ("delivery_backlog", "Records that are still to be delivered.", backlog as f64),
    ] {
        family(&mut text, name, help, [(String::new(), value)]);
    }
    let held = || {
        running
            .iter()
            .flat_map(|record| record.allocated().filter(|gpu| gpu.uuid.is_some()).map(|gpu| (&record.job, gpu)))
    };
    let labelled = |gpu: &GpuRecord, more: &[(&str, &str)]| {
        let label = gpu.label();
        let index = label.rsplit(':').next().unwrap_or_default();
        labels(
            &[
                &[
                    ("gpu", index),
                    ("uuid", gpu.uuid.as_deref().unwrap_or_default()),
                    ("model", gpu.name.as_deref().unwrap_or_default()),
                ],
                more,
            ]
            .concat(),
        )
    };
    for (name, help, value) in OF_GPUS {
        let whole = |gpu: &GpuRecord| value(gpu, gpu.card.as_ref().map_or(gpu.latest, |card| card.latest)?);
        family(&mut text, name, help, held().filter_map(|(_, gpu)| Some((labelled(gpu, &[]), whole(gpu)?))));
    }
    let mut idle_s: BTreeMap<String, f64> = BTreeMap::new();
    for (gpu, seconds) in held().filter_map(|(_, gpu)| Some((gpu, gpu.latest.and(gpu.idle_now_s())?))) {
        idle_s.entry(labelled(gpu, &[])).and_modify(|least| *least = least.min(seconds)).or_insert(seconds);
    }
    family(&mut text, "gpu_idle_seconds", "Time since a job that holds the GPU last worked on it.", idle_s);
    for (name, help, value) in OF_JOBS.into_iter().filter(|_| has_job_labels) {
        let series = held().filter_map(|(job, gpu)| {
            let [user, account] = [&job.user, &job.account].map(|text| text.as_deref().unwrap_or_default());
            Some((
                labelled(gpu, &[("job_id", &job.id), ("user", user), ("account", account)]),
                value(gpu, gpu.latest?)?,
            ))
        });
        family(&mut text, name, help, series);
    }
    text
}
