//! `sampler`.

use super::config::{Config, ConfigFile};
use crate::os::{files, lock, log, spawn};
use crate::recorder::supervisor;
use crate::recorder::worker::Master;
use anyhow::{Result, anyhow};
use std::os::fd::AsFd;
use std::process::ExitCode;

/// Keeps a sampler that dies at once each time from taking a core.
const REVIVAL_PAUSE: std::time::Duration = std::time::Duration::from_secs(1);
const SWITCH_CHECK_PAUSE: std::time::Duration = std::time::Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Keep running when there is no job, as a systemd service
    #[arg(long)]
    service: bool,
    /// Stdin is the sampler's lock, already held
    #[arg(long, hide = true)]
    locked: bool,
    /// The hook that started it ran inside a job
    #[arg(long, hide = true)]
    from_job: bool,
    /// The worker of a sampler that died started it
    #[arg(long, hide = true)]
    revived: bool,
}

impl Args {
    pub fn run(&self, file: &ConfigFile) -> ExitCode {
        // The next hook starts a whole sampler in place of one that has lost a thread.
        std::panic::set_hook(Box::new(|panic| {
            log::warn(panic);
            std::process::exit(1)
        }));
        self.serve(file)
            .map_err(|error| log::warn(error.context("sampler")))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
    }

    fn serve(&self, file: &ConfigFile) -> Result<()> {
        if self.revived {
            spawn::close_inherited_files();
            std::thread::sleep(REVIVAL_PAUSE);
        }
        if self.from_job {
            spawn::join_mounts_of_init()
                .unwrap_or_else(|error| log::warn(error.context("cannot leave the job's mounts")));
        }
        while file.off_switches().iter().any(|switch| switch.exists()) {
            if !self.service {
                return Ok(());
            }
            // A service that kept exiting would be marked as failed, and stay down once it is switched on again.
            std::thread::sleep(SWITCH_CHECK_PAUSE);
        }
        let state_dir = Config::load(file)?.state_dir();
        files::create_dir(&state_dir, 0o755)?;
        log::also_to_file(&state_dir);
        let path = supervisor::lock_path(&state_dir);
        let held = match (self.locked, self.service) {
            (true, _) => Some(std::io::stdin().as_fd().try_clone_to_owned()?.into()),
            (_, true) => Some(lock::acquire(&path)?),
            _ => lock::try_acquire(&path)?,
        };
        let Some(held) = held else {
            return if self.revived { Ok(()) } else { Err(anyhow!("one is running already")) };
        };
        let master = if self.service { Master::Service } else { Master::Sampler(file.named.clone().map(Into::into)) };
        supervisor::serve(held, &master, &|| Ok(Config::load(file)?.sampler_setup()))
    }
}
