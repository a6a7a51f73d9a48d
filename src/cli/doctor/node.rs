//! The driver, the state folder, the backlog and the spool.

use super::Checks;
use crate::cli::config::Config;
use crate::model::gpu::Inventory;
use crate::model::units;
use crate::os::{files, user};
use crate::recorder::probe;
use crate::store::node::NodeStore;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const LITTLE_ROOM_BYTES: u64 = 64 << 20;

pub fn check_gpus(checks: &mut Checks, config: &Config) -> Option<Inventory> {
    let probed = match probe::ask(&config.nvml_library) {
        Ok(probed) if probed.card_count > 0 => probed,
        other => {
            checks.fail(
                "driver",
                other.map_or_else(|error| format!("{error:#}"), |_| "it shows no GPU".into()),
                "make nvidia-smi work on this node",
            );
            return None;
        }
    };
    checks.pass(
        "driver",
        format_args!(
            "{}, {}",
            probed.driver.as_deref().unwrap_or("of unknown version"),
            units::count(probed.card_count as usize, "card")
        ),
    );
    for index in (0..probed.card_count).filter(|&index| probed.gpus.iter().all(|(gpu, _)| gpu.index != index)) {
        checks.fail(
            &format!("GPU {index}"),
            "it does not answer, or is in MIG mode with no instance",
            "look at it with nvidia-smi -L and dmesg",
        );
    }
    for (gpu, abilities) in &probed.gpus {
        let lacking: Vec<&str> = abilities.iter().filter(|(_, has)| !has).map(|(name, _)| name.as_str()).collect();
        let measures = if lacking.is_empty() {
            "measures everything".into()
        } else {
            format!("measures all but {}", lacking.join(", "))
        };
        let (topic, found) = (
            format!("GPU {}", gpu.number()),
            format!("{}, {}: {measures}", gpu.name.as_deref().unwrap_or("unnamed"), gpu.uuid),
        );
        if gpu.mig.is_none() && lacking.contains(&"utilization") {
            checks.warn(
                &topic,
                found,
                "check nvidia-smi -q -d UTILIZATION; until it answers, reports cannot say how busy this GPU was",
            );
        } else {
            checks.pass(&topic, found);
        }
    }
    Some(Inventory { card_count: probed.card_count, gpus: probed.gpus.into_iter().map(|(gpu, _)| gpu).collect() })
}

pub fn check_state(checks: &mut Checks, config: &Config) {
    let dir = config.state_dir();
    let (shown, nearest) = (dir.display(), dir.ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("/")));
    let free_bytes = fs2::available_space(nearest).unwrap_or(0);
    if let Err(error) = files::refuse_network_file_system(nearest) {
        return checks.fail("state", error, "set state_dir to a folder on the node's own disk");
    } else if let Err(error) = files::try_writing_in(nearest) {
        return checks.fail(
            "state",
            format_args!("cannot write in {}: {error}", nearest.display()),
            "set state_dir to a folder that can be written",
        );
    } else if let Some(loose) = files::first_writable_by_others(&dir, user::current_uid()) {
        checks.fail(
            "state",
            format_args!("other users can change {}", loose.display()),
            "make root its owner, and chmod go-w it",
        );
    } else if dir.metadata().is_ok_and(|found| found.mode() & 0o002 != 0 || found.mode() & 0o001 == 0) {
        checks.fail(
            "state",
            format_args!("users must be able to enter {shown}, but not to write there"),
            format_args!("chmod 755 {shown}"),
        );
    } else if free_bytes < LITTLE_ROOM_BYTES {
        checks.fail(
            "state",
            format_args!("{shown} has only {} free", units::memory((free_bytes >> 20) as f64)),
            "free some room there",
        );
    } else {
        checks.pass("state", format_args!("{shown}, {} free", units::memory((free_bytes >> 20) as f64)));
    }
    if let Some(Err(error)) = config.db_group().map(user::group_id) {
        checks.fail("database", error, "correct db_group");
    }
    let mut names = std::fs::read_dir(&dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into_owned());
    if let Some(name) = names.find(|name| name.starts_with("damaged-") && name.ends_with(".db")) {
        checks.warn(
            "database",
            format_args!("a damaged one was set aside as {name}"),
            "check the disk; sqlite3's .recover may save its jobs; then remove it",
        );
    }
    if NodeStore::path_in(&dir).exists() {
        match NodeStore::open(&dir).and_then(|store| Ok((store.backlog()?, store.next_deliveries(1000)?))) {
            Err(error) => checks.fail(
                "database",
                error,
                "if it is damaged, the next hook sets it aside; else correct its owner and mode",
            ),
            Ok((count, waiting)) => match waiting.iter().find_map(|delivery| delivery.last_error.as_ref()) {
                Some(error) => checks.fail(
                    "backlog",
                    format_args!("{count} undelivered; {error}"),
                    "remove the cause; the sampler keeps trying",
                ),
                None => checks.pass("backlog", format_args!("{count} on their way")),
            },
        }
    }
}

pub fn check_outputs(checks: &mut Checks, config: &Config) {
    if !config.user_dir.depends_on_user() {
        checks.warn(
            "records",
            "user_dir is one folder for all, and only its first user can write there",
            "put ~ or %u in user_dir",
        );
    }
    match config.spool().map(|spool| (spool.probe(), spool)) {
        None => checks.pass("spool", "none is set"),
        Some((Ok(()), spool)) => checks.pass(
            "spool",
            format_args!("{}, written as {}", spool.dir.display(), spool.user.as_deref().unwrap_or("root")),
        ),
        Some((Err(error), spool)) => {
            let remedy = format!(
                "set spool_user, and run install -d -o {} -m 755 {}",
                spool.user.as_deref().unwrap_or("THAT_USER"),
                spool.dir.display()
            );
            checks.fail("spool", error, remedy);
        }
    }
    if let Some(textfile) = config.sampler_setup().textfile {
        match files::try_writing_in(textfile.path.parent().unwrap_or(&textfile.path)) {
            Ok(()) => checks.pass("metrics", textfile.path.display()),
            Err(error) => checks.fail(
                "metrics",
                format_args!("cannot write {}: {error}", textfile.path.display()),
                "create its folder",
            ),
        }
    }
}
