//! `sampler`.

use super::config::{Config, ConfigFile};
use crate::os::{files, lock, log, spawn};
use crate::recorder::supervisor;
use anyhow::{Context, Result};
use std::os::fd::AsFd;
use std::process::ExitCode;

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
        if self.from_job {
            spawn::join_mounts_of_init()
                .unwrap_or_else(|error| log::warn(error.context("cannot leave the job's mounts")));
        }
        if file.off_switches().iter().any(|switch| switch.exists()) {
            return Ok(());
        }
        let state_dir = Config::load(file)?.state_dir();
        files::create_dir(&state_dir, 0o755)?;
        log::also_to_file(&state_dir);
        let path = supervisor::lock_path(&state_dir);
        let held = match (self.locked, self.service) {
            (true, _) => std::io::stdin().as_fd().try_clone_to_owned()?.into(),
            (_, true) => lock::acquire(&path)?,
            _ => lock::try_acquire(&path)?.context("one is running already")?,
        };
        supervisor::serve(held, self.service, &|| Ok(Config::load(file)?.sampler_setup()))
    }
}
