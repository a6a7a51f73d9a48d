//! The only process that loads NVML. A call may block for ever, so each card has a thread, and the
//! supervisor ends the process by killing it.

use super::card::Card;
use super::identify::OnNode;
use super::protocol::{Order, Reading, Task};
use super::supervisor;
use crate::gpu::nvml::Driver;
use crate::os::clock::Clock;
use crate::os::{log, spawn};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};

/// The first line that a worker reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Brief {
    pub nvml_library: OsString,
    pub interval_ms: i64,
    pub clock_offset_ms: i64,
    pub master: Master,
}

/// Who started the worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Master {
    /// A `gpueff run`, by its pid.
    Command(u32),
    /// A sampler that a hook started, with its configuration file. Should it die, the worker starts another.
    Sampler(Option<OsString>),
    /// A sampler that a service manager restarts.
    Service,
}

pub fn serve() -> anyhow::Result<()> {
    // The other cards' threads must not go on as if nothing had happened.
    std::panic::set_hook(Box::new(|panic| {
        log::warn(panic);
        std::process::abort()
    }));
    let mut lines = std::io::stdin().lines().map_while(Result::ok);
    let brief: Brief = serde_json::from_str(&lines.next().unwrap_or_default())?;
    let cards = OnceLock::new();
    let driver = OnceLock::new();
    std::thread::scope(|scope| {
        // The driver may hang here too, and this thread must stay free to notice its master's end.
        scope.spawn(|| match Driver::load(Path::new(&brief.nvml_library)) {
            Err(error) => send(&[Reading::Failed(format!("{error:#}"))]),
            Ok(loaded) => {
                let (driver, brief) = (driver.get_or_init(|| loaded), &brief);
                let (posts, inboxes): (Vec<Sender<Task>>, Vec<_>) =
                    (0..driver.card_count).map(|_| mpsc::channel()).unzip();
                cards.get_or_init(|| posts);
                send(&[Reading::Ready { driver: driver.version.clone(), card_count: driver.card_count }]);
                (0..)
                    .zip(inboxes)
                    .for_each(|(index, tasks)| drop(scope.spawn(move || tend(driver, index, brief, &tasks))));
            }
        });
        for order in lines.filter_map(|line| serde_json::from_str::<Order>(&line).ok()) {
            let _ = cards.get().and_then(|cards| cards.get(order.card as usize)).map(|card| card.send(order.task));
        }
        // A master that is done kills its worker first, so this one has died.
        if let Master::Sampler(config_file) = &brief.master {
            let _ = supervisor::command(config_file.as_deref().map(Path::new)).arg("--revived").spawn();
        }
        spawn::vanish()
    })
}

fn tend(driver: &Driver, index: u32, brief: &Brief, tasks: &Receiver<Task>) {
    let clock = Clock { offset_ms: brief.clock_offset_ms };
    let command = if let Master::Command(pid) = brief.master { Some(pid) } else { None };
    let identify = OnNode { command, ..OnNode::default() };
    let survey =
        || driver.survey(index).map_err(|error| log::warn(format_args!("GPU {index} does not answer: {error}"))).ok();
    let mut card = Card::new(index, brief.interval_ms);
    let mut task = Some(Task::Survey);
    loop {
        send(&card.work(task, clock.now(), &identify, survey));
        task = match tasks.recv_timeout(clock.until(card.next_due_ms())) {
            Ok(task) => Some(task),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return,
        };
    }
}

fn send(readings: &[Reading]) {
    let mut lines = Vec::new();
    for reading in readings {
        serde_json::to_writer(&mut lines, reading).expect("a reading is plain data");
        lines.push(b'\n');
    }
    // If the master has gone, the main thread sees it too.
    let _ = std::io::stdout().lock().write_all(&lines);
}
