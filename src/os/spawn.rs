//! Starting and ending processes, where that takes `unsafe`.
#![allow(unsafe_code)]

use nix::sys::signal::SigSet;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// This program again. The link still works after an upgrade has replaced the file.
pub fn this_program(subcommand: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("gpueff").arg(subcommand).current_dir("/");
    command
}

pub fn with_signal_mask(command: &mut Command, mask: SigSet) -> &mut Command {
    // SAFETY: pthread_sigmask is async-signal-safe, and the closure owns the set.
    unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) }
}

/// Lets go of pipes and locks that a site's script left open. To be called before anything is opened.
pub fn close_inherited_files() {
    let open: Vec<i32> = super::procfs::numbered_entries("/proc/self/fd".as_ref()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { nix::libc::close(descriptor) };
    }
}

/// `ps` would otherwise call a process that was started through `/proc/self/exe` "exe".
pub fn name_this_process() {
    let _ = nix::sys::prctl::set_name(c"gpueff");
}

/// Ends this process as the signal would have, but with no core dump of its own.
pub fn die_by(signal: i32) {
    let _ = nix::sys::prctl::set_dumpable(false);
    let _ = SigSet::empty().thread_set_mask();
    // SAFETY: restores the default action, which runs none of our code.
    unsafe {
        nix::libc::signal(signal, nix::libc::SIG_DFL);
        nix::libc::raise(signal);
    }
}

/// A parent that ignored SIGCHLD passes that on, and children's exit statuses would be lost.
pub fn hear_of_children() {
    // SAFETY: restores the default action, which runs none of our code.
    unsafe { nix::libc::signal(nix::libc::SIGCHLD, nix::libc::SIG_DFL) };
}

/// Leaves a job's private view of the file systems, which ends with the job. To be called before any thread exists.
pub fn join_mounts_of_init() -> anyhow::Result<()> {
    Ok(nix::sched::setns(std::fs::File::open("/proc/1/ns/mnt")?, nix::sched::CloneFlags::CLONE_NEWNS)?)
}

/// Exits with 0 from any thread. slurmd waits until all have closed the hook's pipe, and a thread that is stuck
/// in the kernel would keep it open.
pub fn vanish() -> ! {
    if let Ok(null) = std::fs::File::options().write(true).open("/dev/null") {
        let _ = nix::unistd::dup2_stdout(&null);
        let _ = nix::unistd::dup2_stderr(&null);
    }
    // SAFETY: ends the process, and runs no handlers that another thread could be in the middle of.
    unsafe { nix::libc::_exit(0) }
}
