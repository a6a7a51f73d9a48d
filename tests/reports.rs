//! The text report's form.

use crate::support::records::{Minute, Plan, busy, changed, empty, rendered, text};
use crate::support::*;
use gpueff::analysis::merge;
use gpueff::model::record::Record;
use gpueff::model::sample::Event;
use gpueff::report::{Detail, Format, Style};
use std::process::{Command, Stdio};

pub const HOSTILE: &str = "<script>alert(1)</script>\"'&\n\x1b[2J\u{9b}\u{202e}日本語 =cmd";

/// With a user's text in every place that can hold it.
pub fn hostile_record() -> Record {
    changed(Plan::new(60, 1, 2).record(|_, _| busy(20.0)), |record| {
        let job = &mut record.job;
        for text in
            [&mut job.name, &mut job.account, &mut job.user, &mut job.partition, &mut record.gpus[0].processes[0].name]
        {
            *text = Some(HOSTILE.repeat(5));
        }
        record.gpus[0].steps[0].step = HOSTILE.into();
    })
}

/// 512 GPUs with much wrong, and a node missing.
pub fn large_record() -> Record {
    let mut records = Plan::new(120, 65, 8).node_records(|gpu, minute| match gpu {
        40..56 => Some(empty()),
        77 if minute > 70 => None,
        77 => Some(Minute { event: (minute == 70).then_some(Event::Xid(Some(79))), ..busy(90.0) }),
        200..264 if minute > 80 => Some(busy(0.0)),
        300 => Some(busy(25.0)),
        _ => Some(busy(if minute < 6 || minute % 30 == 0 {
            5.0
        } else {
            70.0 + ((gpu as i64 * 7 + minute * 3) % 25) as f32
        })),
    });
    records.pop();
    changed(merge::latest(records).unwrap(), |record| {
        record.site.help_url = Some("https://example.org/gpus".into());
        record.site.rates.per_gpu_hour = Some(2.0);
        record.nodes.iter_mut().for_each(|node| {
            (node.cpus_used, node.memory_peak_mib, node.memory_limit_mib) = (Some(3.5), Some(90_000.0), Some(256_000.0))
        });
    })
}

fn styles() -> impl Iterator<Item = Style> {
    [Detail::Summary, Detail::Usual, Detail::Verbose]
        .into_iter()
        .flat_map(|detail| [false, true].map(|ascii| Style { detail, ascii, colour: false }))
}

#[test]
fn a_job_on_512_gpus_fits_in_40_lines() {
    let record = large_record();
    let report = text(&record);
    assert!(report.lines().count() <= 40, "{report}");
    for said in ["gpu006:0 0%", "The spread of 512 GPUs", "64 of 65 reported"] {
        assert_says(&report, said);
    }
    assert_says(&rendered(&record, Format::Text, Style { detail: Detail::Verbose, ..Style::default() }), "gpu064:7");
}

#[test]
fn text_keeps_to_80_columns_and_users_text_stays_text() {
    let long_names = changed(Plan::new(60, 1, 2).record(|_, _| busy(20.0)), |record| {
        record.nodes[0].name = "a-node-with-a-very-long-name-indeed-0001".into();
        record.gpus.iter_mut().for_each(|gpu| gpu.node = record.nodes[0].name.clone());
    });
    for (record, style) in
        [hostile_record(), long_names].iter().flat_map(|record| styles().map(move |style| (record, style)))
    {
        let report = rendered(record, Format::Text, style);
        for line in report.lines() {
            assert!(
                unicode_width::UnicodeWidthStr::width(line) <= 80
                    && !line.contains(|c: char| c.is_control() || c == '\u{202e}'),
                "{line:?}"
            );
        }
        assert_eq!(report.is_ascii(), style.ascii);
    }
    assert!(!rendered(&hostile_record(), Format::Json, Style::default()).trim_end().contains(char::is_control));
}

#[test]
fn the_timeline_tells_idle_from_unknown() {
    let record = Plan::new(90, 1, 1)
        .node_records(|_, minute| (!(30..60).contains(&minute)).then(|| busy(if minute < 30 { 100.0 } else { 0.0 })))
        .remove(0);
    let report = rendered(&record, Format::Text, Style { ascii: true, ..Style::default() });
    assert_says(&report, "##????????__");
}

#[test]
fn colour_is_for_terminals_and_yields_to_no_color() {
    let on_terminal = |variables: &[(&str, &str)]| {
        let pty = nix::pty::openpty(None, None).unwrap();
        let mut command: Command = bare();
        let mut child = command
            .args(["demo", "short"])
            .env("TERM", "xterm")
            .envs(variables.iter().copied())
            .stdout(pty.slave)
            .spawn()
            .unwrap();
        drop(command);
        let mut shown = Vec::new();
        // A terminal whose other end has closed ends with an error.
        let _ = std::io::Read::read_to_end(&mut std::fs::File::from(pty.master), &mut shown);
        assert!(child.wait().unwrap().success() && String::from_utf8_lossy(&shown).contains("Verdict"));
        shown.contains(&0x1b)
    };
    assert_eq!([on_terminal(&[]), on_terminal(&[("NO_COLOR", "1")])], [true, false]);
    assert!(!bare().args(["demo", "short"]).env("TERM", "xterm").succeeds().contains('\x1b'));
    assert!(bare().args(["demo", "short", "--ascii"]).succeeds().is_ascii());
}

#[test]
fn a_reader_that_leaves_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(bare().args(["demo", "short"]).stdout(writer).stderr(Stdio::piped()).exits_0_within(30), "");
}
