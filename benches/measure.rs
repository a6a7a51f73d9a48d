//! Clocks and scales.

use crate::support::{names_in, read};
use std::process::{Command, Stdio};
use std::time::Instant;

pub fn show(what: &str, figure: impl std::fmt::Display) {
    println!("{what:<62} {figure}");
}

pub fn time_ms(command: &mut Command) -> f64 {
    let began = Instant::now();
    assert!(command.stdout(Stdio::null()).status().unwrap().success(), "{command:?}");
    began.elapsed().as_secs_f64() * 1e3
}

pub fn quantile(values: &[f64], fraction: f64) -> f64 {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * fraction).round() as usize]
}

pub fn show_times(what: &str, times_ms: &[f64]) {
    let tail = if times_ms.len() >= 100 {
        format!(", 99th percentile {:.1} ms", quantile(times_ms, 0.99))
    } else {
        String::new()
    };
    show(what, format!("median {:.1} ms{tail} (of {})", quantile(times_ms, 0.5), times_ms.len()));
}

pub fn show_command(what: &str, runs: usize, command: &mut Command) {
    show_times(what, &(0..runs).map(|_| time_ms(command)).collect::<Vec<_>>());
}

/// A number from a `Key: value` file under `/proc`.
pub fn proc_number(path: &str, key: &str) -> Option<f64> {
    std::fs::read_to_string(path)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

/// Seconds, and the peak of its resident memory in MiB.
pub fn time_and_memory(command: &mut Command) -> (f64, f64) {
    let (began, mut child, mut peak_kib) =
        (Instant::now(), command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(), 0.0);
    while child.try_wait().unwrap().is_none() {
        peak_kib = proc_number(&format!("/proc/{}/status", child.id()), "VmHWM:").unwrap_or(peak_kib);
        std::thread::sleep(began.elapsed().div_f64(100.0).min(std::time::Duration::from_millis(20)));
    }
    assert!(child.wait().unwrap().success(), "{command:?}");
    (began.elapsed().as_secs_f64(), peak_kib / 1024.0)
}

/// Of all their living threads, to the nanosecond.
pub fn cpu_ms(pids: &[u32]) -> f64 {
    let threads = pids.iter().flat_map(|pid| {
        names_in(format!("/proc/{pid}/task"))
            .into_iter()
            .map(move |thread| format!("/proc/{pid}/task/{thread}/schedstat"))
    });
    threads.map(|path| read(path).split(' ').next().unwrap().parse::<f64>().unwrap() / 1e6).sum()
}

pub fn pss_mib(pids: &[u32]) -> f64 {
    pids.iter().filter_map(|pid| proc_number(&format!("/proc/{pid}/smaps_rollup"), "Pss:")).sum::<f64>() / 1024.0
}
