//! A private two-node Slurm cluster that runs the shipped hook scripts, with the fake driver on each node.

use super::node::{FOUR_CARDS, query};
use super::{PROGRAM, Run, eventually, fake_nvml, in_repository, read, require_root, set_mode, write_script};
use serde_json::Value;
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

pub struct Cluster {
    dir: TempDir,
}

/// In each text, `@/` stands for the cluster's folder.
#[derive(Default)]
pub struct Setup<'a> {
    /// More arguments for `minicluster.sh up`.
    pub options: &'a [&'a str],
    pub gres_conf: &'a str,
    pub config: &'a str,
    /// Runs in the hooks before the program does.
    pub before_program: &'a str,
    /// Neither the program nor its hooks are put in place.
    pub is_bare: bool,
}

impl Cluster {
    pub fn up(setup: Setup) -> Self {
        require_root();
        let cluster = Self { dir: tempfile::Builder::new().prefix("gpueff-").tempdir().unwrap() };
        let at = |text: &str| text.replace("@/", &cluster.path("").to_string_lossy());
        set_mode(cluster.path(""), 0o755);
        std::fs::create_dir(cluster.path("sbin")).unwrap();
        Command::new("cp").arg(PROGRAM).arg(fake_nvml()).arg(cluster.path("")).succeeds();
        Command::new("cp")
            .arg(in_repository("tests/fake_nvml/gpuload.sh"))
            .arg(cluster.path("sbin/gpuload"))
            .succeeds();
        Command::new("cp").arg("-r").args(["prolog.d", "epilog.d"].map(in_repository)).arg(cluster.path("")).succeeds();
        Command::new("chmod").args(["-R", "go-w"]).arg(cluster.path("")).succeeds();
        for node in ["n1", "n2"] {
            let scenario = cluster.path(&format!("sbin/scenario-{node}"));
            std::fs::write(&scenario, FOUR_CARDS.replace("GPU-", &format!("GPU-{node}-")) + "\n").unwrap();
            set_mode(scenario, 0o666);
        }
        let usual = "state_dir = \"@/state/%N\"\nnvml_library = \"@/libfake_nvml.so\"\ninterval = \"500ms\"\n";
        std::fs::write(cluster.path("config.toml"), at(&format!("{usual}{}", setup.config))).unwrap();
        std::fs::write(cluster.path("gres.conf"), setup.gres_conf).unwrap();
        if !setup.is_bare {
            let variables = "export GPUEFF_CONFIG=@/config.toml FAKE_NVML=@/sbin/scenario-%N";
            write_script(
                &cluster.path("sbin/gpueff"),
                &at(&format!("#!/bin/sh\n{variables}\n{}\nexec @/gpueff \"$@\"", setup.before_program)),
            );
        }
        let fixed =
            ["--prolog", "@/prolog.d/*", "--epilog", "@/epilog.d/*", "--sbin", "@/sbin", "--gres-conf", "@/gres.conf"];
        cluster
            .script("up")
            .args(fixed.iter().skip(if setup.is_bare { 4 } else { 0 }).chain(setup.options).map(|word| at(word)))
            .succeeds();
        cluster
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn in_home(&self, name: &str) -> PathBuf {
        self.path("slurm/home").join(name)
    }

    fn script(&self, verb: &str) -> Command {
        let mut command = Command::new("/bin/bash");
        command
            .env_clear()
            .env("TZ", "UTC")
            .arg(in_repository("tests/minicluster.sh"))
            .arg(verb)
            .arg(self.path("slurm"));
        command
    }

    fn shell(&self, who: &[&str], line: &str) -> Command {
        let mut command = self.script("exec");
        let line =
            format!("export PATH=/usr/local/sbin:$PATH; {}", line.replace("@/", &self.path("").to_string_lossy()));
        command.args(who).args(["bash", "-c", &line]).current_dir(self.in_home(""));
        command
    }

    pub fn alice(&self, line: &str) -> Command {
        self.shell(&["--user"], line)
    }

    pub fn root(&self, line: &str) -> Command {
        self.shell(&[], line)
    }

    /// Returns the job's id.
    #[track_caller]
    pub fn sbatch(&self, arguments: &str) -> String {
        self.alice(&format!("sbatch --parsable {arguments}")).succeeds().trim().to_owned()
    }

    #[track_caller]
    pub fn await_state(&self, job: &str, state: &str) {
        eventually(&format!("job {job} is {state}"), || {
            self.root(&format!("squeue -h -j {job} -o %T")).succeeds().trim() == state
        });
    }

    /// Waits until every job and epilog has ended, and checks that no node was drained.
    #[track_caller]
    pub fn settle(&self) {
        eventually("the queue is empty", || self.root("squeue -h").succeeds().is_empty());
        assert_eq!(self.root("sinfo -h -R").succeeds(), "");
    }

    /// As alice sees it on a login node.
    #[track_caller]
    pub fn record(&self, job: &str) -> Value {
        self.alice(&format!("gpueff report {job} --format json")).json()
    }

    #[track_caller]
    pub fn run(&self, sbatch_arguments: &str) -> Value {
        let job = self.sbatch(sbatch_arguments);
        self.settle();
        self.record(&job)
    }

    pub fn report_file(&self, job: &str) -> String {
        read(self.in_home(&format!("gpueff-{job}.txt")))
    }

    pub fn query(&self, node: &str, select: &str) -> Value {
        query(&self.path(&format!("state/{node}/gpueff.db")), select)
    }

    pub fn log(&self) -> String {
        ["n1", "n2"]
            .map(|node| std::fs::read_to_string(self.path(&format!("state/{node}/gpueff.log"))).unwrap_or_default())
            .concat()
    }

    #[track_caller]
    pub fn await_no_sampler(&self) {
        eventually("the samplers are gone", || {
            self.root("cat /proc/[0-9]*/comm | grep -x gpueff").finished().stdout.is_empty()
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let state =
                self.root("squeue -s; tail @/sbin/scenario-*; tail -n 20 slurm-*.out ../log/slurm*.log").finished();
            eprintln!("gpueff's log:\n{}\n{}", self.log(), String::from_utf8_lossy(&state.stdout));
        }
        self.script("down").finished();
    }
}
