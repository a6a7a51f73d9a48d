//! Records of long jobs, folded from made-up samples by the real analysis.

use gpueff::analysis::fold::Fold;
use gpueff::analysis::{merge, node_record, summary};
use gpueff::model::gpu::GpuInfo;
use gpueff::model::process::{Claim, Evidence, Process};
use gpueff::model::record::{Document, Record};
use gpueff::model::run::{Grant, Holding, Launch, Run, Window};
use gpueff::model::sample::{Counter, Event, Metric, ProcessSample, Sample, Slice, Stay};
use gpueff::model::site::Site;
use gpueff::model::stat::Rise;
use gpueff::report::{self, Format, Style};

/// 2027-01-15 00:00 UTC.
pub const START_MS: i64 = 1_799_971_200_000;
pub const MINUTE_MS: i64 = 60_000;

/// What a GPU does for a minute.
#[derive(Clone)]
pub struct Minute {
    pub util_pct: f32,
    pub memory_mib: f32,
    /// Of the busy time.
    pub sm_pct: f32,
    pub tensor_pct: f32,
    pub fp32_pct: f32,
    pub traffic_pct: f32,
    pub power_w: Option<f32>,
    pub clock_mhz: f32,
    pub counters: Vec<(Counter, f64)>,
    pub event: Option<Event>,
    pub step: Option<u32>,
}

pub fn busy(util_pct: f32) -> Minute {
    let (counters, event) = Default::default();
    Minute {
        util_pct,
        memory_mib: 30_000.0,
        sm_pct: 80.0,
        tensor_pct: 40.0,
        fp32_pct: 5.0,
        traffic_pct: 40.0,
        power_w: None,
        clock_mhz: 1900.0,
        counters,
        event,
        step: Some(0),
    }
}

/// With no process.
pub fn empty() -> Minute {
    Minute { memory_mib: 0.0, step: None, ..busy(0.0) }
}

impl Minute {
    fn sample(&self, start_ms: i64, job_id: &str) -> Sample {
        let (end_ms, power_w) = (start_ms + MINUTE_MS, self.power_w.unwrap_or(70.0 + 5.0 * self.util_pct));
        let slice = Slice {
            length_ms: MINUTE_MS,
            util_pct: Some(self.util_pct),
            memory_mib: Some(self.memory_mib),
            power_w: Some(power_w),
        };
        let mut sample = Sample { start_ms, end_ms, slices: vec![slice], watched_xids: true, ..Sample::default() };
        sample.util_pct.add(Some(self.util_pct), MINUTE_MS);
        let of_busy = [
            (Metric::SmActivePct, self.sm_pct),
            (Metric::TensorPct, self.tensor_pct),
            (Metric::Fp32Pct, self.fp32_pct),
            (Metric::MemoryUtilPct, self.traffic_pct),
        ];
        for (metric, value) in of_busy
            .map(|(metric, pct)| (metric, pct * self.util_pct / 100.0))
            .into_iter()
            .chain([(Metric::BusySmClockMhz, self.clock_mhz)])
        {
            sample.metrics.entry(metric).or_default().add(Some(value), MINUTE_MS);
        }
        let counters = [(Counter::EnergyJ, 0.0), (Counter::EccUncorrected, 0.0), (Counter::ThermalThrottleS, 0.0)]
            .into_iter()
            .chain(self.counters.clone());
        sample.counters = counters.map(|(counter, by)| (counter, Rise { by, over_ms: MINUTE_MS })).collect();
        sample.events.extend(self.event.map(|event| (start_ms, event)));
        let listed = |step: u32| {
            let claim = Some(Claim { job: job_id.into(), step: Some(step.to_string()), by: Evidence::Cgroup });
            let process = Process {
                pid: 1000 + step,
                started_ticks: Some(1),
                name: Some("python".into()),
                uid: Some(4242),
                claim,
            };
            let stays = vec![Stay { from_ms: start_ms, to_ms: end_ms, memory_mib: Some(self.memory_mib) }];
            ProcessSample {
                process,
                stays,
                work_part: Some(1.0),
                traffic_part: Some(1.0),
                excused: true,
                ..ProcessSample::default()
            }
        };
        sample.processes = Some(self.step.map(listed).into_iter().collect());
        sample
    }
}

#[derive(Clone)]
pub struct Plan {
    pub launch: Launch,
    pub start_ms: i64,
    pub minutes: i64,
    pub nodes: u32,
    pub gpus_a_node: u32,
    pub part: f64,
    pub model: &'static str,
    pub site: Site,
}

impl Plan {
    pub fn new(minutes: i64, nodes: u32, gpus_a_node: u32) -> Self {
        let [cluster, user, account, partition] =
            ["test", "alice", "physics", "main"].map(|name| Some(name.to_owned()));
        let launch = Launch {
            job_id: "100".into(),
            uid: 4242,
            cluster,
            user,
            account,
            partition,
            cpus: Some(8),
            ..Launch::default()
        };
        Self {
            launch,
            start_ms: START_MS,
            minutes,
            nodes,
            gpus_a_node,
            part: 1.0,
            model: "NVIDIA H100",
            site: Site::default(),
        }
    }

    pub fn id(mut self, job_id: u32) -> Self {
        self.launch.job_id = job_id.to_string();
        self
    }

    /// `does` is given a GPU's number in the job and the minute; `None` is a minute with no sample.
    pub fn node_records(&self, does: impl Fn(u32, i64) -> Option<Minute>) -> Vec<Record> {
        let node_list = if self.nodes == 1 { "gpu001".into() } else { format!("gpu[001-{:03}]", self.nodes) };
        let end_ms = self.start_ms + self.minutes * MINUTE_MS;
        let of_node = |node: u32| {
            let launch = Launch {
                node: format!("gpu{:03}", node + 1),
                node_list: node_list.clone(),
                node_count: self.nodes,
                ..self.launch.clone()
            };
            let mut run = Run { launch, start_ms: self.start_ms, end_ms: Some(end_ms), ..Run::default() };
            run.observed.facts.name = Some("train".into());
            let of_gpu = |index: u32| {
                let uuid = format!("GPU-{node:08x}-{index:04x}-4c5d-8e9f-0123456789ab");
                let gpu = Some(GpuInfo {
                    uuid,
                    name: Some(self.model.into()),
                    index,
                    memory_total_mib: Some(81_559),
                    ..GpuInfo::default()
                });
                let grant =
                    Grant { gpu, slurm_index: Some(index), allocated: true, part: Some(self.part), ..Grant::default() };
                let (holding, mut fold) = (
                    Holding { id: None, grant, window: Window { from_ms: self.start_ms, to_ms: None } },
                    Fold::default(),
                );
                for (minute, done) in (0..self.minutes)
                    .filter_map(|minute| Some((minute, does(node * self.gpus_a_node + index, minute)?)))
                {
                    fold.add(
                        &done.sample(self.start_ms + minute * MINUTE_MS, &run.launch.job_id),
                        &run,
                        &holding,
                        &self.site.thresholds,
                    );
                }
                (holding, fold)
            };
            node_record::build(&run, &(0..self.gpus_a_node).map(of_gpu).collect::<Vec<_>>(), &self.site, end_ms, 10_000)
        };
        (0..self.nodes).map(of_node).collect()
    }

    pub fn record(&self, does: impl Fn(u32, i64) -> Minute) -> Record {
        merge::latest(self.node_records(|gpu, minute| Some(does(gpu, minute)))).unwrap()
    }
}

/// Changes a record, and draws its conclusions again.
pub fn changed(mut record: Record, change: impl FnOnce(&mut Record)) -> Record {
    change(&mut record);
    summary::conclude(record)
}

pub fn rendered(record: &Record, format: Format, style: Style) -> String {
    report::render(&Document::Job(record.clone().into()), format, style).unwrap()
}

pub fn text(record: &Record) -> String {
    rendered(record, Format::Text, Style::default())
}
