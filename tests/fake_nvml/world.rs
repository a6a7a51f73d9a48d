//! The fake's GPUs, as a scenario file describes them. The file may grow while the library is loaded.
//!
//! `FAKE_NVML` names the file, with `%N` for `SLURMD_NODENAME`; without it, the file is `/run/fake_nvml`.
//! Each line is `<Unix ms> <subject> <verb> key=value...`:
//!
//! ```text
//! 0 driver set loaded=0 hang=1 calls=FILE    no driver; init never returns; log each call's name
//! 0 GPU-a  card name=H100 minor=2 mib=81559 cpus=0x0f
//! 0 MIG-x  mig card=GPU-a gi=1 slices=3 mib=40000
//! T GPU-a  load pid=7 util=80 mib=900 sm=50 tensor=20 fp32=5 traffic=30 kind=graphics|mps
//! T GPU-a  end pid=7
//! T GPU-a  set without=ring,energy garbage=util hang=1 lost=1 gone=1 dry=1 reasons=0x20 mhz=1400
//! T GPU-a  set ecc=2 corrected=5 replays=1 thermal_ns=9 power_ns=9 reset=1
//! T GPU-a  xid code=79
//! ```

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::Read;
use std::time::{SystemTime, UNIX_EPOCH};

pub const IDLE_W: f64 = 70.0;
pub const WATTS_A_PCT: f64 = 5.0;

pub fn now_ms() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64() * 1e3
}

#[derive(Clone, Default)]
pub struct Settings(HashMap<String, String>);

impl Settings {
    pub fn text(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    pub fn number(&self, key: &str, default: f64) -> f64 {
        match self.text(key) {
            "" => default,
            text => text
                .strip_prefix("0x")
                .map_or_else(|| text.parse().unwrap(), |hex| u64::from_str_radix(hex, 16).unwrap() as f64),
        }
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.number(key, 0.0) != 0.0
    }

    pub fn lists(&self, key: &str, item: &str) -> bool {
        self.text(key).split(',').any(|listed| listed == item)
    }
}

pub struct Load {
    pub from_ms: f64,
    pub to_ms: f64,
    pub settings: Settings,
}

impl Load {
    pub fn pid(&self) -> u32 {
        self.settings.number("pid", 0.0) as u32
    }

    /// A percentage times the milliseconds for which it held within a span. All but `util` are of the busy time.
    pub fn integral(&self, key: &str, from_ms: f64, to_ms: f64) -> f64 {
        let usual = match key {
            "sm" => 80.0,
            "tensor" | "traffic" => 40.0,
            _ => 0.0,
        };
        let of_busy = if key == "util" { 1.0 } else { self.settings.number(key, usual) / 100.0 };
        self.settings.number("util", 0.0) * of_busy * (self.to_ms.min(to_ms) - self.from_ms.max(from_ms)).max(0.0)
    }
}

#[derive(Default)]
pub struct Gpu {
    pub uuid: String,
    pub settings: Settings,
    pub loads: Vec<Load>,
    pub xids: VecDeque<u64>,
    /// When its energy counter was 0.
    pub reset_ms: f64,
}

impl Gpu {
    pub fn mean(&self, key: &str, from_ms: f64, to_ms: f64) -> f64 {
        (self.loads.iter().map(|load| load.integral(key, from_ms, to_ms)).sum::<f64>() / (to_ms - from_ms)).min(100.0)
    }

    pub fn present(&self) -> impl Iterator<Item = &Load> {
        let now_ms = now_ms();
        self.loads.iter().filter(move |load| (load.from_ms..load.to_ms).contains(&now_ms))
    }

    pub fn is_card(&self) -> bool {
        self.settings.text("card").is_empty()
    }
}

pub struct World {
    file: Option<File>,
    unread: String,
    pub driver: Settings,
    pub gpus: Vec<Gpu>,
}

impl World {
    pub fn open() -> Self {
        let node = std::env::var("SLURMD_NODENAME").unwrap_or_default();
        let file = File::open(std::env::var("FAKE_NVML").unwrap_or("/run/fake_nvml".into()).replace("%N", &node)).ok();
        Self { file, unread: String::new(), driver: Settings::default(), gpus: Vec::new() }
    }

    pub fn has_scenario(&self) -> bool {
        self.file.is_some()
    }

    pub fn catch_up(&mut self) {
        if let Some(file) = &mut self.file {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = file.read(&mut buffer) {
                self.unread += std::str::from_utf8(&buffer[..count]).unwrap();
            }
        }
        while let Some(end) = self.unread.find('\n') {
            let line: String = self.unread.drain(..=end).collect();
            self.apply(&line);
        }
    }

    fn apply(&mut self, line: &str) {
        let [at_ms, subject, verb, pairs @ ..] = &line.split_whitespace().collect::<Vec<_>>()[..] else { return };
        let pairs = pairs
            .iter()
            .map(|pair| pair.split_once('=').unwrap())
            .map(|(key, value)| (key.to_owned(), value.to_owned()));
        let (at_ms, settings): (f64, _) = (at_ms.parse().unwrap(), Settings(pairs.collect()));
        if *subject == "driver" {
            return self.driver.0.extend(settings.0);
        }
        if ["card", "mig"].contains(verb) {
            // The counter is long past 0 when a job starts.
            return self.gpus.push(Gpu { uuid: (*subject).into(), settings, reset_ms: 1.6e12, ..Gpu::default() });
        }
        let gpu = self.gpus.iter_mut().find(|gpu| gpu.uuid == *subject).expect("the scenario names its GPUs first");
        if ["load", "end"].contains(verb) {
            let same = gpu.loads.iter_mut().filter(|load| f64::from(load.pid()) == settings.number("pid", 0.0));
            same.for_each(|load| load.to_ms = load.to_ms.min(at_ms));
        }
        match *verb {
            "load" => gpu.loads.push(Load { from_ms: at_ms, to_ms: f64::MAX, settings }),
            "xid" => gpu.xids.push_back(settings.number("code", 0.0) as u64),
            "set" if settings.is_set("reset") => gpu.reset_ms = at_ms,
            "set" => gpu.settings.0.extend(settings.0),
            _ => assert_eq!(*verb, "end"),
        }
    }

    pub fn cards(&self) -> Vec<usize> {
        (0..self.gpus.len()).filter(|&at| self.gpus[at].is_card()).collect()
    }

    pub fn instances(&self, card: usize) -> Vec<usize> {
        let is_of_card = |gpu: &Gpu| gpu.settings.text("card") == self.gpus[card].uuid && !gpu.settings.is_set("gone");
        (0..self.gpus.len()).filter(|&at| is_of_card(&self.gpus[at])).collect()
    }
}
