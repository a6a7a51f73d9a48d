//! `gpus`.

use super::config::{Config, expand_hosts};
use super::output::{self, ListFormat};
use crate::model::hostlist;
use crate::model::node_state::{HeldNow, NodeState};
use crate::model::units::{self, percent};
use crate::model::value::Value;
use crate::report::tables;
use crate::slurm::occupancy::{self, Place, Use};
use anyhow::{Context, Result, ensure};
use chrono::Utc;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

/// A node writes its state every minute.
const FRESH_S: f64 = 180.0;
const COLUMNS: [&str; 13] = [
    "node",
    "node_state",
    "gpu_type",
    "slurm_index",
    "gpu_index",
    "gpu_uuid",
    "state",
    "job_id",
    "user_name",
    "held_s",
    "util_pct",
    "memory_mib",
    "idle_s",
];

#[derive(clap::Args)]
pub struct Args {
    /// Only GPUs that are held and have done no work for this long, as 1h; needs spool_dir
    #[arg(long, value_name = "TIME", value_parser = super::period::parse_length)]
    idle_for: Option<Duration>,
    /// Only free GPUs
    #[arg(long, conflicts_with = "idle_for")]
    free: bool,
    /// As gpu[01-04]
    #[arg(short = 'N', short_alias = 'w', long, value_name = "NODES", value_parser = expand_hosts)]
    node: Vec<Vec<String>>,
    /// [default: table; with --idle-for, csv]
    #[arg(short, long)]
    format: Option<ListFormat>,
}

struct Row<'a> {
    place: &'a Place,
    live: Option<&'a HeldNow>,
}

fn word(state: Use) -> &'static str {
    match state {
        Use::Free => "free",
        Use::Held => "held",
        Use::Shared => "shared",
        Use::Unavailable => "unavailable",
    }
}

impl Args {
    pub fn run(&self, config: &Config) -> Result<()> {
        let spool = config.spool();
        ensure!(self.idle_for.is_none() || spool.is_some(), "--idle-for needs the nodes' state; set spool_dir");
        let mut places = occupancy::ask().context("cannot ask Slurm; run this on a host of the cluster")?;
        let nodes: HashSet<&String> = self.node.iter().flatten().collect();
        places.retain(|place| nodes.is_empty() || nodes.contains(&place.node));
        let busy_nodes: HashSet<&str> =
            places.iter().filter(|place| place.job.is_some()).map(|place| place.node.as_str()).collect();
        let is_fresh = |state: &NodeState| units::seconds_between(state.at, Utc::now()) < FRESH_S;
        let states: HashMap<&str, NodeState> = busy_nodes
            .into_iter()
            .filter_map(|node| Some((node, spool.as_ref()?.state_of(node).filter(is_fresh)?)))
            .collect();
        let live = |place: &Place| {
            let job = place.job.as_ref()?;
            states
                .get(place.node.as_str())?
                .gpus
                .iter()
                .find(|gpu| gpu.job_id == job.id && gpu.slurm_index == place.slurm_index)
        };
        let is_wanted = |row: &Row| {
            let is_idle = |idle_for: Duration| {
                row.live.and_then(|live| live.idle_s).is_some_and(|idle_s| idle_s >= idle_for.as_secs_f64())
            };
            self.idle_for.is_none_or(is_idle) && (!self.free || row.place.state == Use::Free)
        };
        let rows: Vec<Row> = places.iter().map(|place| Row { place, live: live(place) }).filter(is_wanted).collect();
        let format = self.format.unwrap_or(if self.idle_for.is_some() { ListFormat::Csv } else { ListFormat::Table });
        let Some(notation) = format.notation() else {
            let columns = ["node", "type", "Slurm's GPUs", "state", "job", "user", ">for", ">busy", ">idle for"];
            let shown = if spool.is_some() { columns.len() } else { columns.len() - 2 };
            let cells = rows.chunk_by(Row::reads_like).map(|alike| cells(alike)[..shown].to_vec()).collect();
            return output::print(&tables::wide(
                &columns[..shown],
                cells,
                totals(&places),
                output::stdout_style(config),
            ));
        };
        let mut listing = output::listing(notation, &COLUMNS);
        rows.iter().try_for_each(|row| listing.add(&row.values()))?;
        listing.finish()
    }
}

impl Row<'_> {
    fn held_s(&self) -> Option<i64> {
        Some((Utc::now().timestamp() - self.place.job.as_ref()?.started_unix_s?).max(0))
    }

    fn values(&self) -> [Value<'_>; COLUMNS.len()] {
        let (place, job, live) = (self.place, self.place.job.as_ref(), self.live);
        [
            (&place.node).into(),
            (&place.node_state).into(),
            (&place.gpu_type).into(),
            place.slurm_index.into(),
            live.and_then(|live| live.index).into(),
            live.and_then(|live| live.uuid.as_ref()).into(),
            word(place.state).into(),
            job.map(|job| &job.name).into(),
            job.map(|job| &job.user).into(),
            self.held_s().into(),
            live.and_then(|live| live.util_pct).into(),
            live.and_then(|live| live.memory_mib).into(),
            live.and_then(|live| live.idle_s).into(),
        ]
    }

    fn reads_like(&self, other: &Self) -> bool {
        let (a, b) = (self.place, other.place);
        (&a.node, &a.gpu_type, a.state, &a.job) == (&b.node, &b.gpu_type, b.state, &b.job)
            && self.live.or(other.live).is_none()
    }
}

fn cells(alike: &[Row]) -> [String; 9] {
    let (Row { place, live }, job) = (&alike[0], alike[0].place.job.as_ref());
    let numbers: Option<Vec<String>> = alike.iter().map(|row| Some(row.place.slurm_index?.to_string())).collect();
    let unknown_holder = if matches!(place.state, Use::Held | Use::Shared) { "?" } else { "" };
    [
        place.node.clone(),
        place.gpu_type.clone().unwrap_or("gpu".into()),
        numbers.map_or_else(
            || format!("({})", units::count(alike.len(), "GPU")),
            |numbers| hostlist::compress(&numbers).replace(['[', ']'], ""),
        ),
        if place.state == Use::Unavailable { place.node_state.clone() } else { word(place.state).into() },
        job.map_or(unknown_holder.into(), |job| job.name.clone()),
        job.map_or(unknown_holder.into(), |job| job.user.clone()),
        alike[0].held_s().map(|held_s| units::duration(held_s as f64)).unwrap_or_default(),
        live.and_then(|live| live.util_pct).map(percent).unwrap_or_default(),
        live.and_then(|live| live.idle_s).filter(|&idle_s| idle_s >= 1.0).map(units::duration).unwrap_or_default(),
    ]
}

fn totals(places: &[Place]) -> Vec<String> {
    let mut by_type: BTreeMap<&str, Vec<Use>> = BTreeMap::new();
    // A shared GPU has a place for each of its jobs.
    for gpu in places.chunk_by(|a, b| a.node == b.node && a.slurm_index.is_some() && a.slurm_index == b.slurm_index) {
        by_type.entry(gpu[0].gpu_type.as_deref().unwrap_or("gpu")).or_default().push(gpu[0].state);
    }
    let line = |(gpu_type, states): (&str, Vec<Use>)| {
        let count = |state: Use| states.iter().filter(|other| **other == state).count();
        let rest = [Use::Held, Use::Shared, Use::Unavailable].into_iter().filter(|state| count(*state) > 0);
        format!(
            "{gpu_type}: {} of {} free{}",
            count(Use::Free),
            states.len(),
            rest.map(|state| format!(", {} {}", count(state), word(state))).collect::<String>()
        )
    };
    if by_type.is_empty() { vec!["Slurm lists no GPUs there.".into()] } else { by_type.into_iter().map(line).collect() }
}
