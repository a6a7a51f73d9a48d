//! The only process that loads NVML. A call may block for ever, so each card has a thread, and the
//! supervisor ends the process by killing it.

use super::card::Card;
use super::identify::OnNode;
use super::protocol::{Order, Reading, Task};
use crate::gpu::nvml::Driver;
use crate::os::clock::Clock;
use crate::os::{log, spawn};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};

/// The first line that a worker reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Brief {
    pub nvml_library: OsString,
    pub interval_ms: i64,
    pub clock_offset_ms: i64,
    /// The pid of the `gpueff run` that is being served.
    pub command: Option<u32>,
}

pub fn serve() -> anyhow::Result<()> {
    spawn::die_with_parent();
    // The other cards' threads must not go on as if nothing had happened.
    std::panic::set_hook(Box::new(|panic| {
        log::warn(panic);
        std::process::abort()
    }));
    let mut lines = std::io::stdin().lines().map_while(Result::ok);
    let brief: Brief = serde_json::from_str(&lines.next().unwrap_or_default())?;
    let driver = match Driver::load(Path::new(&brief.nvml_library)) {
        Ok(driver) => driver,
        Err(error) => {
            send(&[Reading::Failed(format!("{error:#}"))]);
            return Ok(());
        }
    };
    send(&[Reading::Ready { driver: driver.version.clone(), card_count: driver.card_count }]);
    std::thread::scope(|scope| {
        let start = |index| {
            let (post, tasks) = mpsc::channel();
            let (driver, brief) = (&driver, &brief);
            scope.spawn(move || tend(driver, index, brief, &tasks));
            post
        };
        let cards: Vec<_> = (0..driver.card_count).map(start).collect();
        for order in lines.filter_map(|line| serde_json::from_str::<Order>(&line).ok()) {
            let _ = cards.get(order.card as usize).map(|card| card.send(order.task));
        }
        // A thread may be stuck in the driver, and is not waited for.
        std::process::exit(0)
    })
}

fn tend(driver: &Driver, index: u32, brief: &Brief, tasks: &Receiver<Task>) {
    let clock = Clock { offset_ms: brief.clock_offset_ms };
    let identify = OnNode { command: brief.command, ..OnNode::default() };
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
    if !lines.is_empty() && std::io::stdout().lock().write_all(&lines).is_err() {
        std::process::exit(0);
    }
}
