//! File systems that only one test sees.

use super::{Run, read, require_root, sleep_ms};
use std::path::{Path, PathBuf};
use std::process::Command;

/// From here on, this thread and its children have mounts of their own, which end with them.
pub fn private_mounts() {
    require_root();
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
    Command::new("mount").args(["--make-rprivate", "/"]).succeeds();
}

pub struct Mount(pub PathBuf);

impl Mount {
    pub fn tmpfs(at: &Path, options: &str) -> Self {
        std::fs::create_dir_all(at).unwrap();
        Command::new("mount").args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(at).succeeds();
        Self(at.into())
    }

    /// A FUSE file system whose server never answers, as a dead file server does not.
    pub fn hung(at: &Path) -> (Self, std::fs::File) {
        use std::os::fd::AsRawFd;
        std::fs::create_dir_all(at).unwrap();
        let server = std::fs::File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options = format!("fd={},rootmode=40755,user_id=0,group_id=0,allow_other", server.as_raw_fd());
        nix::mount::mount(Some("hung"), at, Some("fuse"), nix::mount::MsFlags::empty(), Some(options.as_str()))
            .unwrap();
        (Self(at.into()), server)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = nix::mount::umount2(&self.0, nix::mount::MntFlags::MNT_DETACH);
    }
}

/// A cgroup hierarchy with no controller. While it is mounted, the machine's own are hidden from the test.
pub struct OwnHierarchy {
    cgroups: Mount,
}

impl OwnHierarchy {
    const NAME: &str = "gpueff_test";

    pub fn mount() -> Self {
        let hierarchy = Self { cgroups: Mount::tmpfs(Path::new("/sys/fs/cgroup"), "mode=755") };
        std::fs::create_dir(hierarchy.folder()).unwrap();
        hierarchy.mount_command().succeeds();
        hierarchy
    }

    pub fn folder(&self) -> PathBuf {
        self.cgroups.0.join(Self::NAME)
    }

    fn mount_command(&self) -> Command {
        let mut command = Command::new("mount");
        command.args(["-t", "cgroup", "-o", &format!("none,name={}", Self::NAME), "none"]).arg(self.folder());
        command
    }
}

impl Drop for OwnHierarchy {
    /// The kernel drops a hierarchy only if it is unmounted after its last cgroup was freed, which takes a moment.
    fn drop(&mut self) {
        for _ in 0..10 {
            Command::new("find").arg(self.folder()).args(["-mindepth", "1", "-type", "d", "-delete"]).finished();
            sleep_ms(200);
            Command::new("umount").arg(self.folder()).finished();
            sleep_ms(200);
            if !read("/proc/self/cgroup").contains(Self::NAME) {
                return;
            }
            self.mount_command().finished();
        }
    }
}
