//! What the tests share.

pub mod cluster;
pub mod mounts;
pub mod node;
pub mod records;
pub mod replays;

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};
use std::time::{Duration, Instant};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_gpueff");

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn fake_nvml_path() -> PathBuf {
    Path::new(PROGRAM).with_file_name("examples/libfake_nvml.so")
}

pub fn fake_nvml() -> PathBuf {
    let library = fake_nvml_path();
    assert!(
        library.exists(),
        "{} is missing; a plain `cargo test` or `cargo build --examples` builds it",
        library.display()
    );
    library
}

/// The program with no configuration, no home and no way to reach a Slurm.
pub fn bare() -> Command {
    let mut command = Command::new(PROGRAM);
    command.env_clear().env("PATH", "/nonexistent").env("GPUEFF_CONFIG", "/dev/null").env("TZ", "UTC");
    command
}

pub fn require_root() {
    assert!(nix::unistd::geteuid().is_root(), "this test needs root");
}

pub fn now_ms() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

pub fn sleep_ms(ms: u64) {
    std::thread::sleep(Duration::from_millis(ms));
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(40), "waited in vain until {what}");
        sleep_ms(20);
    }
}

#[track_caller]
pub fn assert_near(value: impl Into<Value>, expected: f64, tolerance: f64) {
    let value = value.into();
    assert!(
        value.as_f64().is_some_and(|value| (value - expected).abs() <= tolerance),
        "{value} is not {expected} ± {tolerance}"
    );
}

/// Compares without regard to where lines are broken.
#[track_caller]
pub fn assert_says(text: &str, expected: &str) {
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let (said, wanted) = (words(text), words(expected));
    let splits_a_number =
        |at: usize| at > 0 && said.as_bytes().get(at - 1..=at).is_some_and(|pair| pair.iter().all(u8::is_ascii_digit));
    let is_said =
        said.match_indices(&wanted).any(|(at, _)| !splits_a_number(at) && !splits_a_number(at + wanted.len()));
    assert!(is_said, "\"{expected}\" is not in:\n{text}");
}

pub fn codes(record: &Value) -> Vec<&str> {
    record["findings"].as_array().unwrap().iter().map(|finding| finding["code"].as_str().unwrap()).collect()
}

#[track_caller]
pub fn message<'a>(record: &'a Value, code: &str) -> &'a str {
    let found = record["findings"].as_array().unwrap().iter().find(|finding| finding["code"] == code);
    found.unwrap_or_else(|| panic!("no {code} in {}", record["findings"]))["message"].as_str().unwrap()
}

/// One field of each element of an array.
pub fn each(array: &Value, field: &str) -> Value {
    array.as_array().unwrap().iter().map(|element| element[field].clone()).collect()
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}

pub fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let mut names: Vec<_> = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned())
        .collect();
    names.sort();
    names
}

pub fn set_mode(path: impl AsRef<Path>, mode: u32) {
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode)).unwrap();
}

pub fn mode_of(path: impl AsRef<Path>) -> u32 {
    std::os::unix::fs::MetadataExt::mode(&path.as_ref().metadata().unwrap()) & 0o7777
}

/// Through a child: a file that this process had open for writing could still be open in another test's fork.
pub fn write_script(path: &Path, text: &str) {
    Command::new("sh").args(["-c", r#"printf '%s\n' "$1" >"$0" && chmod 755 "$0""#]).arg(path).arg(text).succeeds();
}

pub trait Run {
    fn finished(&mut self) -> Output;

    /// Returns stdout.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let output = self.finished();
        let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success(), "{}\n{stdout}\n{stderr}", output.status);
        stdout.into_owned()
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.succeeds()).unwrap()
    }

    /// Returns the one line on stderr.
    #[track_caller]
    fn fails(&mut self) -> String {
        let output = self.finished();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(output.status.code().is_some_and(|code| code != 0), "{}: {stderr}", output.status);
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        stderr
    }

    /// Returns stderr.
    #[track_caller]
    fn exits_0_within(&mut self, limit_s: u64) -> String {
        let (began, output) = (Instant::now(), self.finished());
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(began.elapsed() < Duration::from_secs(limit_s), "took {:?}: {stderr}", began.elapsed());
        assert_eq!(output.status.code(), Some(0), "{stderr}");
        stderr
    }
}

impl Run for Command {
    fn finished(&mut self) -> Output {
        self.output().unwrap_or_else(|error| panic!("cannot run {self:?}: {error}"))
    }
}

/// A process that ends with the test.
pub struct Owned(pub Child);

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
