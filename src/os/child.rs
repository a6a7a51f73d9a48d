//! Waiting for other processes.

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::sync::mpsc;
use std::time::Duration;

/// Runs `command` with `input`, and kills it at `limit`. Returns only once the child is gone, so a
/// caller has at most one stuck child.
pub fn output_within(command: &mut Command, input: &[u8], limit: Duration) -> Result<Output> {
    let program = command.get_program().to_string_lossy().into_owned();
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    let group = Pid::from_raw(child.id() as i32);
    let (finished, finish) = mpsc::channel::<()>();
    let watchdog = std::thread::spawn(move || {
        let late = finish.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout);
        late && killpg(group, Signal::SIGKILL).is_ok()
    });
    // A child that exits without reading tells why through its status.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
    let output = child.wait_with_output();
    drop(finished);
    if watchdog.join().unwrap_or(false) {
        bail!("no answer within {}", humantime::format_duration(limit));
    }
    output.with_context(|| format!("cannot read from {program}"))
}

/// The output if the command succeeded, else its last words as the error.
pub fn successful(output: Output) -> Result<Output> {
    if output.status.success() {
        return Ok(output);
    }
    match String::from_utf8_lossy(&output.stderr).lines().last() {
        Some(line) => bail!("{}", line.trim_start_matches("gpueff: ")),
        None => bail!("ended with {}", output.status),
    }
}

/// Returns when a process has ended that need not be our child. Fails before Linux 5.3.
pub fn await_end_of(pid: u32) -> Result<()> {
    use rustix::event::{PollFd, PollFlags, poll};
    use rustix::process::{Pid, PidfdFlags, pidfd_open};
    let process = pidfd_open(Pid::from_raw(pid.try_into()?).context("no such pid")?, PidfdFlags::empty())?;
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], None))?;
    Ok(())
}
