//! The hooks' and the sampler's log: syslog, stderr and a bounded file.

use super::files;
use nix::syslog::{Facility, LogFlags, Severity, openlog, syslog};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const ROTATE_AT_BYTES: u64 = 1 << 20;

static FILE: OnceLock<PathBuf> = OnceLock::new();

pub fn also_to_file(state_dir: &Path) {
    FILE.get_or_init(|| state_dir.join("gpueff.log"));
}

pub fn to_stderr(message: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "gpueff: {}", one_line(message));
}

fn one_line(message: impl std::fmt::Display) -> String {
    format!("{message:#}").replace(char::is_control, "?")
}

/// A log that cannot be written must not stop the work, so failures are dropped.
pub fn warn(message: impl std::fmt::Display) {
    let line = one_line(message);
    to_stderr(&line);
    let _ = openlog(Some(c"gpueff"), LogFlags::LOG_PID, Facility::LOG_DAEMON);
    let _ = syslog(Severity::LOG_WARNING, &line);
    if let Some(path) = FILE.get() {
        if path.metadata().is_ok_and(|file| file.len() > ROTATE_AT_BYTES) {
            let _ = std::fs::rename(path, path.with_extension("log.old"));
        }
        if let Ok(mut file) = files::open_private(path) {
            let time = chrono::Local::now().format("%Y-%m-%dT%H:%M:%S%:z");
            let _ = file.write_all(format!("{time} {line}\n").as_bytes());
        }
    }
}
