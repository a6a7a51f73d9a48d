//! Numbers as people read them.

use chrono::{DateTime, Local, Utc};

pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    let (days, hours, minutes) = (whole / 86_400, whole / 3600 % 24, whole / 60 % 60);
    match whole {
        0..10 => format!("{seconds:.1}s"),
        10..60 => format!("{whole}s"),
        60..3600 => format!("{minutes}m {:02}s", whole % 60),
        3600..86_400 => format!("{hours}h {minutes:02}m"),
        _ => format!("{days}d {hours}h"),
    }
}

/// Three significant digits, but never an exponent.
pub fn number(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

/// A little is not shown as none, nor nearly all as all.
pub fn percent(pct: f64) -> String {
    if (0.05..0.95).contains(&pct) || (99.5..99.95).contains(&pct) {
        format!("{pct:.1}%")
    } else {
        format!("{pct:.0}%")
    }
}

pub fn memory(mib: f64) -> String {
    if mib < 1023.5 { format!("{mib:.0} MiB") } else { format!("{:.1} GiB", mib / 1024.0) }
}

pub fn energy(joules: f64) -> String {
    let watt_hours = joules / 3600.0;
    match watt_hours {
        ..0.1 => format!("{joules:.0} J"),
        0.1..1e3 => format!("{} Wh", number(watt_hours)),
        1e3..1e6 => format!("{} kWh", number(watt_hours / 1e3)),
        _ => format!("{} MWh", number(watt_hours / 1e6)),
    }
}

fn gpu_time_unit(gpu_hours: f64) -> (f64, &'static str) {
    match gpu_hours * 60.0 {
        ..2.0 => (3600.0, "GPU-seconds"),
        2.0..60.0 => (60.0, "GPU-minutes"),
        _ => (1.0, "GPU-hours"),
    }
}

pub fn gpu_time(gpu_hours: f64) -> String {
    format!("{} {}", gpu_time_number(gpu_hours, gpu_hours), gpu_time_unit(gpu_hours).1)
}

/// The bare number, in the unit that suits `whole_gpu_hours`.
pub fn gpu_time_number(gpu_hours: f64, whole_gpu_hours: f64) -> String {
    let (factor, _) = gpu_time_unit(whole_gpu_hours);
    let decimals = usize::from(whole_gpu_hours * factor < if factor == 1.0 { 99.95 } else { 9.95 });
    format!("{:.decimals$}", gpu_hours * factor)
}

pub fn count(count: usize, noun: &str) -> String {
    let plural = match count {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{count} {noun}{plural}")
}

pub fn local_time(time: DateTime<Utc>) -> String {
    time.with_timezone(&Local).format("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn seconds_between(from: DateTime<Utc>, to: DateTime<Utc>) -> f64 {
    (to - from).num_milliseconds() as f64 / 1e3
}

pub fn unix_time(unix_ms: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_millis(unix_ms).unwrap_or_default()
}

pub fn unix_s(time: DateTime<Utc>) -> f64 {
    time.timestamp_millis() as f64 / 1e3
}

pub fn rounded(value: f64, decimals: i32) -> f64 {
    let scale = 10f64.powi(decimals);
    // Adding zero turns -0.0 into 0.0.
    (value * scale).round() / scale + 0.0
}

/// Users' text must not move a terminal's cursor, reverse a line or forge a line in a log.
pub fn printable(text: &str) -> String {
    let is_layout =
        |c| matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if c.is_control() || is_layout(c) { '?' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_suit_the_size() {
        assert_eq!([2.9, 59.6, 8040.0, 1_814_400.0].map(duration), ["2.9s", "1m 00s", "2h 14m", "21d 0h"]);
        assert_eq!([0.0, 0.3, 41.4, 99.7, 100.0].map(percent), ["0%", "0.3%", "41%", "99.7%", "100%"]);
        assert_eq!([508.0, 19_080_000.0].map(energy), ["0.14 Wh", "5.30 kWh"]);
        assert_eq!([526.0, 23_654.0].map(memory), ["526 MiB", "23.1 GiB"]);
        assert_eq!([0.01, 0.5, 17.9].map(gpu_time), ["36 GPU-seconds", "30 GPU-minutes", "17.9 GPU-hours"]);
    }
}
