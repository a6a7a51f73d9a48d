//! `doctor`. Each check says what it found, and each failure what to do.

mod node;
mod slurm;

use super::config::{Config, ConfigFile};
use super::output;
use crate::model::units::{self, printable};
use crate::os::user;
use anyhow::Result;
use std::fmt::Display;
use std::process::ExitCode;

#[derive(Default)]
struct Checks {
    failures: usize,
    warnings: usize,
}

impl Checks {
    fn say(mark: &str, topic: &str, found: impl Display, remedy: Option<&dyn Display>) {
        let remedy =
            remedy.map(|remedy| format!("{:<15}Remedy: {}\n", "", printable(&remedy.to_string()))).unwrap_or_default();
        let _ = output::print(&format!("{mark:<5}{topic:<10}{}\n{remedy}", printable(&format!("{found:#}"))));
    }

    fn pass(&mut self, topic: &str, found: impl Display) {
        Self::say("ok", topic, found, None);
    }

    /// Recording works, but less well than it could.
    fn warn(&mut self, topic: &str, found: impl Display, remedy: impl Display) {
        self.warnings += 1;
        Self::say("warn", topic, found, Some(&remedy));
    }

    fn fail(&mut self, topic: &str, found: impl Display, remedy: impl Display) {
        self.failures += 1;
        Self::say("FAIL", topic, found, Some(&remedy));
    }
}

pub fn run(file: &ConfigFile) -> Result<ExitCode> {
    let mut checks = Checks::default();
    if user::current_uid() != 0 {
        checks.warn("user", "you are not root, and the hooks are", "run this as root to see what they see");
    }
    if let Some(switch) = file.off_switches().iter().find(|switch| switch.exists()) {
        checks.fail("switch", "recording is switched off", format_args!("remove {}", switch.display()));
    }
    match Config::load(file) {
        Ok(config) => {
            checks.pass(
                "config",
                if file.path().exists() {
                    file.path().display().to_string()
                } else {
                    "no file; the defaults apply".into()
                },
            );
            let inventory = node::check_gpus(&mut checks, &config);
            slurm::check(&mut checks, &config, inventory.as_ref());
            node::check_state(&mut checks, &config);
            node::check_outputs(&mut checks, &config);
        }
        Err(error) => checks.fail("config", error, "correct the file; until then no job is recorded"),
    }
    output::print(&format!(
        "\n{}, {}.\n",
        units::count(checks.failures, "failure"),
        units::count(checks.warnings, "warning")
    ))?;
    Ok(if checks.failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
