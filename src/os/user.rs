//! Accounts. Lookups can hang on a name service, so the prolog makes none.

use anyhow::{Context, Result};
use nix::unistd::{self, Gid, Group, Uid, User};
use std::ffi::CString;
use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct Account {
    pub name: String,
    pub gid: u32,
    pub home: PathBuf,
}

impl From<User> for Account {
    fn from(user: User) -> Self {
        Self { name: user.name, gid: user.gid.as_raw(), home: user.dir }
    }
}

pub fn current_uid() -> u32 {
    unistd::geteuid().as_raw()
}

pub fn account(uid: u32) -> Option<Account> {
    User::from_uid(Uid::from_raw(uid)).ok()?.map(Account::from)
}

/// The uid too.
pub fn named(name: &str) -> Result<(u32, Account)> {
    let user = User::from_name(name).ok().flatten().with_context(|| format!("there is no user \"{name}\""))?;
    Ok((user.uid.as_raw(), user.into()))
}

pub fn group_id(name: &str) -> Result<u32> {
    let found = Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
    found.or(name.parse().ok()).with_context(|| format!("there is no group \"{name}\""))
}

/// Gives up root for good.
pub fn become_user(uid: u32, gid: u32, name: Option<&str>) -> Result<()> {
    if uid == current_uid() {
        return Ok(());
    }
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    let switch = || {
        match name.and_then(|name| CString::new(name).ok()) {
            Some(name) => unistd::initgroups(&name, gid)?,
            None => unistd::setgroups(&[gid])?,
        }
        unistd::setresgid(gid, gid, gid)?;
        unistd::setresuid(uid, uid, uid)?;
        nix::sys::prctl::set_dumpable(false)
    };
    switch().with_context(|| format!("cannot act as user {uid}; the hooks must run as root"))
}

pub fn short_host_name() -> String {
    let name = unistd::gethostname().unwrap_or_default();
    name.to_string_lossy().split('.').next().unwrap_or_default().to_owned()
}
