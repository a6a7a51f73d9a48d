//! Running jobs for their owners, over the sampler's socket. A client sends nothing: the kernel says who it is.

use crate::model::record::Record;
use crate::os::socket;
use anyhow::{Result, anyhow};
use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// However often a user asks, the sampler makes their records at most once in this time.
const ANSWER_KEPT: Duration = Duration::from_millis(250);
const MOST_READERS_A_USER: usize = 8;
const WRITE_LIMIT: Duration = Duration::from_secs(2);
const ANSWER_WAIT: Duration = Duration::from_secs(5);
/// Tells an answer with no records from a refusal.
const END: &[u8] = b"end";

struct Asker {
    answer: Option<(Instant, Arc<Vec<u8>>)>,
    /// Each thread that writes to this user holds a clone.
    readers: Arc<()>,
}

pub(super) fn serve(listener: &UnixListener, records_of: impl Fn(u32) -> Option<Vec<Record>>) {
    let mut askers: HashMap<u32, Asker> = HashMap::new();
    for mut stream in listener.incoming().flatten() {
        let Some(uid) = socket::peer_uid(&stream) else { continue };
        askers.values_mut().for_each(|asker| drop(asker.answer.take_if(|(made, _)| made.elapsed() > ANSWER_KEPT)));
        let asker = askers.entry(uid).or_insert_with(|| Asker { answer: None, readers: Arc::new(()) });
        if Arc::strong_count(&asker.readers) > MOST_READERS_A_USER {
            continue;
        }
        asker.answer = asker.answer.take().or_else(|| {
            let mut lines = Vec::new();
            for record in records_of(uid)? {
                serde_json::to_writer(&mut lines, &if uid == 0 { record } else { record.for_owner() }).ok()?;
                lines.push(b'\n');
            }
            lines.extend(END);
            Some((Instant::now(), Arc::new(lines)))
        });
        let Some((_, answer)) = asker.answer.clone() else { continue };
        let reader = asker.readers.clone();
        let _ = std::thread::Builder::new().spawn(move || {
            let _ = stream.set_write_timeout(Some(WRITE_LIMIT)).and_then(|()| stream.write_all(&answer));
            drop(reader);
        });
    }
}

/// The caller's running jobs on this node; for root, all. None where no sampler runs.
pub fn ask(state_dir: &Path) -> Result<Vec<Record>> {
    let connect = || socket::connect(state_dir, socket::QUERIES);
    match connect().map(read) {
        Ok(Ok(records)) => Ok(records),
        Ok(Err(error)) if connect().is_ok() => Err(error.context("the sampler on this node did not answer; try again")),
        // A sampler whose last job has just ended leaves without an answer.
        _ => Ok(Vec::new()),
    }
}

fn read(stream: UnixStream) -> Result<Vec<Record>> {
    stream.set_read_timeout(Some(ANSWER_WAIT))?;
    let mut records = Vec::new();
    for line in BufReader::new(stream).split(b'\n') {
        match line? {
            line if line == END => return Ok(records),
            line => records.push(Record::parse(&line).map_err(|error| anyhow!(error))?),
        }
    }
    Err(anyhow!("it hung up"))
}
