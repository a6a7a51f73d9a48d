//! The configuration file, as people write it well and badly.

use crate::support::node::Node;
use crate::support::*;

fn demo_with(content: &[u8]) -> std::process::Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    bare().args(["demo", "short", "--config"]).arg(file.path()).finished()
}

#[test]
fn mistakes_are_named_with_their_line() {
    for (content, said) in [
        ("# a\n\nintervall = \"1s\"", "line 3: unknown key `intervall`"),
        ("[thresholds]\nidle_pct = 1\nidel_pct = 2", "line 3: unknown key `idel_pct` in [thresholds]"),
        ("[rates]\nper_kwh = 1\ninterval = \"1s\"", "line 3: unknown key `interval` in [rates]"),
        ("[[gpu_slices]]\ngres = \"a\"\nmemory_gib = 1\nmemory = 2", "line 4: unknown key `memory`"),
        ("interval = 10", "line 1: write a time in quotes and with its unit"),
        ("interval = \"1ms\"", "interval must be from"),
        ("state_dir = \"~/state\"", "cannot hold ~ or %u"),
        ("state_dir = \"state\"", "must start with /"),
        ("user_dir = \"/x/%j\"", "may hold only %u, %N"),
        ("whole_nodes = \"n[1-\"", "is not a list of nodes"),
        ("[rates]\nper_kwh = -0.3", "line 2: a number here must be finite and not negative"),
        ("[gpu_map]\nn1 = [true]", "a GPU's number in nvidia-smi, or its UUID"),
        ("report_formats = [\"pdf\"]", "expected one of `text`, `json`, `html`"),
        ("interval = “10s”", "line 1:"),
    ] {
        let output = demo_with(content.as_bytes());
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), stderr.lines().count()), (Some(1), 1), "{content}: {stderr}");
        assert_says(&stderr, said);
    }
    assert_says(&String::from_utf8(demo_with(b"help_url = \"caf\xe9\"").stderr).unwrap(), "save the file as UTF-8");
    assert_says(&String::from_utf8(demo_with(&vec![b'#'; 2 << 20]).stderr).unwrap(), "larger than the limit of 1 MiB");
    assert_says(&bare().args(["demo", "--config", "/nonexistent.toml"]).fails(), "/nonexistent.toml");
}

#[test]
fn files_from_other_editors_work_as_a_clean_one_does() {
    let clean = "# café\n[rates]\ncurrency = \"€\"\nper_gpu_hour = 3600\n";
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1_comment = [b"# caf\xe9\n", &clean.as_bytes()[8..]].concat();
    for content in [
        clean.into(),
        format!("\u{feff}{clean}").into_bytes(),
        clean.replace('\n', "\r\n").into_bytes(),
        utf16,
        latin1_comment,
    ] {
        assert_says(&String::from_utf8(demo_with(&content).stdout).unwrap(), "Cost 2.90 €");
    }
}

#[test]
fn the_shipped_file_changes_nothing_and_all_of_it_can_be_uncommented() {
    let shipped = read(in_repository("packaging/config.toml"));
    assert_eq!(demo_with(shipped.as_bytes()).stdout, demo_with(b"").stdout);
    let uncommented: String = shipped
        .lines()
        .map(|line| {
            format!("{}\n", line.strip_prefix('#').filter(|rest| !rest.starts_with([' ', '#'])).unwrap_or(line))
        })
        .collect();
    assert!(uncommented.contains("\nspool_dir ="));
    assert_eq!(String::from_utf8(demo_with(uncommented.as_bytes()).stderr).unwrap(), "");
}

#[test]
fn a_hook_logs_a_broken_configuration_and_exits_0() {
    let node = Node::with("", "nonsense = 1");
    assert_says(&node.prolog(&node.job(1, "0")), "line 4: unknown key `nonsense`");
    assert_says(&node.epilog(&node.job(1, "0")), "line 4: unknown key `nonsense`");
    assert_says(&node.gpueff("prolog --nonsense").exits_0_within(2), "--nonsense");
    assert_says(&String::from_utf8(node.gpueff("doctor").finished().stdout).unwrap(), "FAIL config");
}
