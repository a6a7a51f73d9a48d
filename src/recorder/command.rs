//! `gpueff run`: the recorder around one command, in a database that lives in memory.

use super::Settings;
use super::engine::Request;
use super::identify::{COMMAND_MARK, command_job_id};
use super::station::{Post, Station};
use super::worker::Master;
use crate::model::record::Record;
use crate::model::run::{Allocation, Ending, HostUsage, JobFacts, JobKind, Launch, Numbering, RunId, Slot};
use crate::os::clock::Clock;
use crate::os::procfs::Environment;
use crate::os::{spawn, user};
use crate::slurm::hook;
use crate::store::node::NodeStore;
use anyhow::{Context, Result, bail};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{self, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};

/// Without persistence mode, the driver takes seconds to start on each GPU.
const DRIVER_WAIT_MS: i64 = 60_000;
const PASSED_ON: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
];

struct Caught {
    signal: Signal,
    /// The terminal sends its signals to the command too.
    by_terminal: bool,
}

/// The command could not be started.
#[derive(Debug)]
pub struct NotStarted(pub std::io::Error);

pub struct Recording {
    station: Station<Caught>,
    id: RunId,
    unblocked: SigSet,
}

impl Recording {
    /// Returns once the GPUs are being measured. To be called before any thread exists.
    pub fn begin(settings: Settings, env: &Environment) -> Result<Self> {
        let caught: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
        let unblocked = caught.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        spawn::hear_of_children();
        let (pid, uid, node) = (std::process::id(), user::current_uid(), hook::node_name(env));
        let mut station = Station::new(NodeStore::in_memory()?, settings, Clock::from_wall(), Master::Command(pid));
        relay_signals(SignalFd::with_flags(&caught, nix::sys::signalfd::SfdFlags::SFD_CLOEXEC)?, station.post.clone());
        let launch = Launch {
            kind: JobKind::Command,
            job_id: command_job_id(pid),
            within_job_id: env.text("SLURM_JOB_ID"),
            uid,
            user: user::account(uid).map(|account| account.name),
            node_list: node.clone(),
            node,
            node_count: 1,
            cpus: std::thread::available_parallelism().ok().map(|count| count.get() as u32),
            ..Launch::default()
        };
        // The run starts once the driver has, so that the driver's start is not charged to the command.
        station.is_kept_ready = true;
        let mut recording = Self { station, id: 0, unblocked };
        recording
            .wait_for(|recording| recording.station.engine.inventory(recording.station.clock.now_ms()).is_some())?;
        let station = &mut recording.station;
        let card_count = station.engine.inventory(station.clock.now_ms()).map_or(0, |inventory| inventory.card_count);
        let allocation = visible_gpus(env, card_count)?;
        recording.id = station.engine.store.add_run(&launch, station.clock.now())?;
        station.refresh()?;
        station.engine.allocate(recording.id, allocation);
        recording.wait_for(|recording| {
            recording.station.engine.is_measuring(recording.id, recording.station.clock.now_ms())
        })?;
        let holdings = recording.station.engine.store.holdings(recording.id)?;
        let names_uuids = env.list("CUDA_VISIBLE_DEVICES").filter(|list| list.contains('-'));
        if let Some(list) = names_uuids.filter(|_| holdings.iter().all(|holding| holding.grant.gpu.is_none())) {
            bail!("CUDA_VISIBLE_DEVICES={list} names no GPU here; nvidia-smi -L lists them");
        }
        Ok(recording)
    }

    fn wait_for(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let deadline_ms = self.station.clock.now_ms() + DRIVER_WAIT_MS;
        loop {
            self.station.step().1?;
            match &self.station.failure {
                Some(failure) => bail!("{failure}"),
                None if is_done(self) => return Ok(()),
                None if self.station.clock.now_ms() > deadline_ms => {
                    bail!("the NVIDIA driver does not answer; check that nvidia-smi works")
                }
                None => {}
            }
            let caught = self.station.wait(self.station.clock.now_ms() + 100);
            if let Some(caught) = caught.iter().find(|caught| caught.signal != Signal::SIGCHLD) {
                spawn::die_by(caught.signal as i32);
            }
        }
    }

    /// Runs the command to its end. Whatever goes wrong with the record, the command is not disturbed.
    pub fn around(mut self, words: &[OsString]) -> Result<(ExitStatus, Result<Record>), NotStarted> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env(COMMAND_MARK, command_job_id(std::process::id()));
        let mut child = spawn::with_signal_mask(&mut command, self.unblocked).spawn().map_err(NotStarted)?;
        let cpu_before_s = children_cpu_s();
        let status = self.wait_for_child(&mut child).map_err(NotStarted)?;
        let name = std::path::Path::new(&words[0]).file_name().map(|name| name.to_string_lossy().into_owned());
        let cpu_s = children_cpu_s().zip(cpu_before_s).map(|(after, before)| after - before);
        Ok((status, self.finish(status, JobFacts { name, ..JobFacts::default() }, cpu_s)))
    }

    fn wait_for_child(&mut self, child: &mut Child) -> std::io::Result<ExitStatus> {
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            let _ = self.station.step();
            for caught in self.station.wait(i64::MAX) {
                if caught.signal != Signal::SIGCHLD && !caught.by_terminal {
                    let _ = signal::kill(Pid::from_raw(child.id() as i32), caught.signal);
                }
            }
        }
    }

    fn finish(&mut self, status: ExitStatus, facts: JobFacts, cpu_s: Option<f64>) -> Result<Record> {
        let (now_ms, station) = (self.station.clock.now_ms(), &mut self.station);
        let ending = Ending { exit_code: status.code(), signal: status.signal(), ..Ending::default() };
        station.engine.observe(self.id, facts, Some(HostUsage { at_ms: now_ms, cpu_s, ..HostUsage::default() }));
        station.engine.store.end_run(self.id, now_ms, &ending)?;
        station.refresh()?;
        loop {
            let (requests, advanced) = station.step();
            advanced.context("cannot make the record")?;
            for request in requests {
                if let Request::Finished(_, record) = request {
                    station.stop_worker();
                    return Ok(*record);
                }
            }
            station.wait(i64::MAX);
        }
    }
}

fn relay_signals(signals: SignalFd, post: Post<Caught>) {
    std::thread::spawn(move || {
        while let Ok(Some(info)) = signals.read_signal() {
            if let Ok(signal) = Signal::try_from(info.ssi_signo as i32) {
                // When the terminal closes, only a session's leader gets the hangup.
                let is_leader = nix::unistd::getsid(None) == Ok(Pid::this());
                let by_terminal = info.ssi_code == nix::libc::SI_KERNEL && !(signal == Signal::SIGHUP && is_leader);
                post.send(Caught { signal, by_terminal });
            }
        }
    });
}

fn children_cpu_s() -> Option<f64> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).ok()?;
    Some(
        [usage.user_time(), usage.system_time()]
            .iter()
            .map(|time| time.tv_sec() as f64 + time.tv_usec() as f64 / 1e6)
            .sum(),
    )
}

/// As CUDA reads its variable: the list ends at the first entry that names no GPU.
fn visible_gpus(env: &Environment, card_count: u32) -> Result<Allocation> {
    if card_count == 0 {
        bail!("the driver shows no GPU; inside a Slurm job, ask for one with --gres=gpu:1");
    }
    let Some(list) = std::env::var_os("CUDA_VISIBLE_DEVICES") else {
        return Ok(Allocation { whole_node: true, ..Allocation::default() });
    };
    let list = list.to_string_lossy();
    let slot = |entry: &str| {
        let whole = Slot { part: Some(1.0), ..Slot::default() };
        match entry.parse::<u32>() {
            Ok(ordinal) => (ordinal < card_count).then_some(Slot { position: Some(ordinal), ..whole }),
            Err(_) => (entry.starts_with("GPU-") || entry.starts_with("MIG-"))
                .then(|| Slot { uuid: Some(entry.into()), ..whole }),
        }
    };
    let mut slots: Vec<Slot> = Vec::new();
    for slot in list.split(',').map(str::trim).map_while(slot) {
        slots.extend((!slots.contains(&slot)).then_some(slot));
    }
    if slots.is_empty() {
        bail!("CUDA_VISIBLE_DEVICES={list} leaves no GPU visible; unset it, or name one of the {card_count} here");
    }
    let in_pci_order = env.text("CUDA_DEVICE_ORDER").as_deref() == Some("PCI_BUS_ID");
    let numbering = if in_pci_order { Numbering::PciOrder } else { Numbering::FastestFirst };
    Ok(Allocation { slots, numbering, ..Allocation::default() })
}
