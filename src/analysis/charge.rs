//! An attempt's GPU-hours on one node and GPU model: the unit that `usage` adds up and `jobs` filters.

use crate::model::record::{GpuRecord, Record};
use crate::model::stat::known_sum;
use std::collections::HashMap;

/// The number of a name in a [`Names`].
pub type NameId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    Cluster,
    User,
    Account,
    Partition,
    Node,
    Model,
    /// The name is all of the attempt's finding codes.
    Findings,
}

pub const DIMENSIONS: usize = 7;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Charge {
    pub attempt: u32,
    pub start_unix_s: u32,
    pub end_unix_s: u32,
    /// By [`Dimension`].
    pub names: [NameId; DIMENSIONS],
    /// The figures are NaN where unknown.
    pub gpu_hours: f32,
    pub busy_gpu_hours: f32,
    pub idle_gpu_hours: f32,
    pub energy_j: f32,
    pub cost: f32,
}

/// The unknown is the empty name.
#[derive(Debug, Default)]
pub struct Names {
    texts: Vec<String>,
    ids: HashMap<String, NameId>,
}

impl Names {
    pub fn id(&mut self, text: &str) -> NameId {
        self.ids.get(text).copied().unwrap_or_else(|| {
            self.insert(self.texts.len() as NameId, text);
            self.texts.len() as NameId - 1
        })
    }

    pub fn insert(&mut self, id: NameId, text: &str) {
        self.texts.resize(self.texts.len().max(id as usize + 1), String::new());
        self.texts[id as usize] = text.to_owned();
        self.ids.insert(text.to_owned(), id);
    }

    pub fn texts(&self) -> &[String] {
        &self.texts
    }
}

/// At least one, so that every attempt can be found.
pub fn of<E>(
    record: &Record,
    attempt: u32,
    mut name_id: impl FnMut(&str) -> Result<NameId, E>,
) -> Result<Vec<Charge>, E> {
    let job = &record.job;
    let mut codes: Vec<&str> = record.findings.iter().map(|finding| finding.code.as_str()).collect();
    codes.sort_unstable();
    let user = job.user.clone().unwrap_or_else(|| job.uid.to_string());
    let [cluster, account, partition] =
        [&job.cluster, &job.account, &job.partition].map(|name| name.as_deref().unwrap_or_default());
    let common =
        [name_id(cluster)?, name_id(&user)?, name_id(account)?, name_id(partition)?, 0, 0, name_id(&codes.join(" "))?];
    let mut gpus: Vec<&GpuRecord> = record.allocated().collect();
    gpus.sort_by_key(|gpu| (&gpu.node, &gpu.name));
    let mut groups: Vec<&[&GpuRecord]> = gpus.chunk_by(|a, b| (&a.node, &a.name) == (&b.node, &b.name)).collect();
    groups.extend(groups.is_empty().then_some(&[][..]));
    let unix_s =
        |time: chrono::DateTime<chrono::Utc>| ((time.timestamp_millis() + 500) / 1000).clamp(0, u32::MAX.into()) as u32;
    let charge = |gpus: &[&GpuRecord]| {
        let sum = |value: fn(&GpuRecord) -> Option<f64>| known_sum(gpus.iter().map(|gpu| value(gpu)));
        let or_nan = |value: Option<f64>| value.map_or(f32::NAN, |value| value as f32);
        let mut names = common;
        names[Dimension::Node as usize] = name_id(gpus.first().map_or(&job.node_list, |gpu| &gpu.node))?;
        names[Dimension::Model as usize] =
            name_id(gpus.first().and_then(|gpu| gpu.name.as_deref()).unwrap_or_default())?;
        let gpu_hours = sum(GpuRecord::gpu_hours);
        Ok(Charge {
            attempt,
            start_unix_s: unix_s(job.started_at.unwrap_or(job.ended_at)),
            end_unix_s: unix_s(job.ended_at),
            names,
            gpu_hours: or_nan(gpu_hours),
            busy_gpu_hours: or_nan(sum(GpuRecord::busy_gpu_hours)),
            idle_gpu_hours: or_nan(sum(GpuRecord::idle_gpu_hours)),
            energy_j: or_nan(sum(|gpu| gpu.figures.energy_j)),
            cost: or_nan(
                record
                    .summary
                    .cost
                    .zip(gpu_hours)
                    .zip(record.summary.gpu_hours)
                    .map(|((cost, part), all)| cost * part / all),
            ),
        })
    };
    groups.into_iter().map(charge).collect()
}
