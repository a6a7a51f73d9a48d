//! The HTML report, and how Chromium shows it. `SCREENSHOTS=FOLDER` keeps the pictures.

use crate::reports::{hostile_record, large_record};
use crate::support::records::{Minute, Plan, busy, empty, rendered};
use crate::support::*;
use gpueff::model::record::Record;
use gpueff::model::sample::Event;
use gpueff::report::{Format, Style};
use std::path::Path;
use std::process::Command;

const SPIKE_MINUTE: i64 = 20_000;

fn page(record: &Record) -> String {
    rendered(record, Format::Html, Style::default())
}

/// 21 days on 8 GPUs, noisy, with many steps, a gap, an error, and a spike of one minute.
fn long_record() -> Record {
    let noise = |gpu: u32, minute: i64| ((minute / 200 * 7919 + i64::from(gpu) * 104_729) % 37) as f32;
    let does = |gpu, minute: i64| match minute {
        9000..10_500 => None,
        SPIKE_MINUTE if gpu == 7 => {
            Some(Minute { memory_mib: 80_000.0, event: Some(Event::Xid(Some(31))), ..busy(100.0) })
        }
        _ if gpu == 7 && minute > 15_000 => Some(empty()),
        _ => Some(Minute {
            memory_mib: 30_000.0 + 500.0 * noise(gpu, minute),
            step: Some(minute as u32 / 100),
            ..busy(60.0 + noise(gpu, minute))
        }),
    };
    Plan::new(21 * 1440, 1, 8).node_records(does).remove(0)
}

#[test]
fn three_weeks_on_eight_gpus_stay_small_and_keep_their_spike_and_gap() {
    let record = long_record();
    let timeline = record.gpus[7].timeline.as_ref().unwrap();
    let bucket = (SPIKE_MINUTE as f64 * 60.0 / timeline.bucket_s) as usize;
    assert_eq!(
        [&timeline.memory_peak_mib, &timeline.util_peak_pct, &timeline.util_pct].map(|series| series.values()[bucket]),
        [80_000, 100, 0].map(Some)
    );
    let page = page(&record);
    assert!(page.len() < 300_000, "{} bytes", page.len());
    // The spike's column reaches 98% of the memory chart's height.
    assert!(
        page.contains("V2h")
            && page.contains("class=\"gap\"")
            && page.contains("class=\"event\"")
            && page.contains("class=\"step\"")
    );
    assert!(!["http:", "https:", "src=", "url(", "<script"].iter().any(|outside| page.contains(outside)));
}

#[test]
fn users_text_is_escaped() {
    let page = page(&hostile_record());
    assert!(
        page.contains("&lt;script&gt;alert(1)")
            && !page.contains("<script")
            && !page.trim_end().contains(char::is_control)
    );
    let mut record = hostile_record();
    record.site.help_url = Some("javascript:alert(1)".into());
    assert!(!self::page(&record).contains("href"));
}

fn chromium(folder: &Path, arguments: &[&str], page: &Path) -> String {
    let mut command = Command::new("chromium");
    command.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]);
    command
        .args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", folder.join("profile").display()));
    command.args(["--hide-scrollbars", "--allow-file-access-from-files"]).args(arguments).arg(page).succeeds()
}

#[test]
#[ignore = "needs Chromium"]
fn it_fits_a_phone_and_shows_in_the_dark_and_on_paper() {
    let temporary = tempfile::tempdir().unwrap();
    let kept = std::env::var_os("SCREENSHOTS").map_or(temporary.path().into(), std::path::PathBuf::from);
    let one = bare().args(["demo", "train-bf16", "--duration", "3m", "--format", "html"]).succeeds();
    for (name, page) in
        [("1", one), ("8", page(&long_record())), ("512", page(&large_record())), ("hostile", page(&hostile_record()))]
    {
        let (file, frame) = (temporary.path().join("report.html"), temporary.path().join("phone.html"));
        std::fs::write(&file, page).unwrap();
        // A window cannot be as narrow as a phone, but a frame can.
        let measure = "const page = this.contentDocument; document.title = [page.documentElement.scrollWidth <= 360, \
            [...page.querySelectorAll('svg')].every(chart => chart.getBoundingClientRect().width > 200), \
            page.querySelectorAll('svg').length >= 4, this.contentWindow.getComputedStyle(page.body).backgroundColor].join(' ')";
        std::fs::write(&frame, format!("<body style='margin:0'><iframe src='report.html' width='360' height='2400' style='border:0' onload=\"{measure}\"></iframe>")).unwrap();
        const DARK: &str = "--blink-settings=preferredColorScheme=0";
        assert_says(
            &chromium(temporary.path(), &["--dump-dom"], &frame),
            "<title>true true true rgb(255, 255, 255)</title>",
        );
        assert_says(
            &chromium(temporary.path(), &["--dump-dom", DARK], &frame),
            "<title>true true true rgb(20, 23, 27)</title>",
        );
        for (look, page, option, more) in [
            ("wide.png", &file, "--screenshot", &["--window-size=1000,2400"][..]),
            ("phone.png", &frame, "--screenshot", &["--window-size=500,2400", DARK]),
            ("paper.pdf", &file, "--print-to-pdf", &["--no-pdf-header-footer", DARK]),
        ] {
            let picture = kept.join(format!("{name}-{look}"));
            chromium(temporary.path(), &[&[format!("{option}={}", picture.display()).as_str()], more].concat(), page);
            assert!(picture.metadata().unwrap().len() > 20_000, "{}", picture.display());
        }
    }
}
