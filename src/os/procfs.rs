//! `/proc`, under a root that tests can replace. A process may vanish at any time, so all is optional.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// Well above any real environment; a user can make one much larger.
const READ_LIMIT_BYTES: u64 = 1 << 20;
const DEEPEST_ANCESTRY: usize = 256;

#[derive(Clone, Debug)]
pub struct Procfs {
    root: PathBuf,
}

#[derive(Clone, Debug)]
pub struct ProcStat {
    pub pid: u32,
    pub name: String,
    pub parent: u32,
    pub started_ticks: u64,
    /// False for a process that is ending, and for a kernel thread.
    pub has_memory: bool,
}

impl Default for Procfs {
    fn default() -> Self {
        Self::under("/")
    }
}

impl Procfs {
    pub fn under(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub fn path(&self, from_root: &str) -> PathBuf {
        self.root.join(from_root)
    }

    /// Any file of the kernel's, by its path from the root.
    pub fn text(&self, path: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&self.bytes(path)?).into_owned())
    }

    fn bytes(&self, path: &str) -> Option<Vec<u8>> {
        let mut content = Vec::with_capacity(1024);
        fs::File::open(self.root.join(path)).ok()?.take(READ_LIMIT_BYTES).read_to_end(&mut content).ok()?;
        Some(content)
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> + use<> {
        numbered_entries(&self.root.join("proc"))
    }

    pub fn stat(&self, pid: u32) -> Option<ProcStat> {
        let text = self.text(&format!("proc/{pid}/stat"))?;
        // The name may hold spaces and brackets.
        let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
        let mut fields = rest.split_whitespace();
        let parent = fields.nth(1)?.parse().ok()?;
        let started_ticks = fields.nth(17)?.parse().ok()?;
        Some(ProcStat { pid, name: name.to_owned(), parent, started_ticks, has_memory: fields.next()? != "0" })
    }

    /// The process itself, then its parent, and so on.
    pub fn lineage(&self, pid: u32) -> impl Iterator<Item = ProcStat> {
        std::iter::successors(self.stat(pid), |child| self.stat(child.parent)).take(DEEPEST_ANCESTRY)
    }

    /// The title that a daemon gave itself.
    pub fn title(&self, pid: u32) -> Option<String> {
        Some(self.text(&format!("proc/{pid}/cmdline"))?.split('\0').next()?.to_owned())
    }

    /// The real user.
    pub fn uid(&self, pid: u32) -> Option<u32> {
        let status = self.text(&format!("proc/{pid}/status"))?;
        status.lines().find_map(|line| line.strip_prefix("Uid:"))?.split_whitespace().next()?.parse().ok()
    }

    pub fn environment(&self, pid: u32) -> Environment {
        Environment::parse(&self.bytes(&format!("proc/{pid}/environ")).unwrap_or_default(), 0)
    }

    /// Where a link such as `fd/1` points. The target is not touched.
    pub fn link(&self, pid: u32, name: &str) -> Option<PathBuf> {
        fs::read_link(self.root.join(format!("proc/{pid}/{name}"))).ok()
    }
}

pub(super) fn numbered_entries<T: FromStr>(folder: &Path) -> impl Iterator<Item = T> + use<T> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// Variables whose values may be any bytes.
#[derive(Clone, Debug, Default)]
pub struct Environment(HashMap<OsString, OsString>);

impl Environment {
    pub fn of_this_process() -> Self {
        Self(std::env::vars_os().collect())
    }

    pub fn parse(content: &[u8], separator: u8) -> Self {
        let pairs = content.split(|&byte| byte == separator).filter_map(|entry| {
            let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
            Some((OsStr::from_bytes(name).to_owned(), OsStr::from_bytes(&value[1..]).to_owned()))
        });
        Self(pairs.collect())
    }

    /// An empty value counts as absent.
    pub fn raw(&self, name: &str) -> Option<OsString> {
        self.0.get(OsStr::new(name)).filter(|value| !value.is_empty()).cloned()
    }

    pub fn text(&self, name: &str) -> Option<String> {
        const LONGEST_CHARS: usize = 256;
        Some(self.raw(name)?.to_string_lossy().chars().take(LONGEST_CHARS).collect())
    }

    /// For lists, which are not cut short as other text is.
    pub fn list(&self, name: &str) -> Option<String> {
        self.raw(name)?.into_string().ok()
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }
}
