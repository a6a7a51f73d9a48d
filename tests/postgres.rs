//! The cluster's tests again, on a PostgreSQL server of the test's own that accepts only TLS.

use crate::cluster_db::{check_database, cookbook, history_with_oddities, write_all};
use crate::support::node::{ALICE, Node};
use crate::support::*;
use std::os::unix::process::CommandExt;
use std::process::Command;

struct Server {
    process: Owned,
    port: u16,
}

impl Server {
    fn start(node: &Node) -> Self {
        let (dir, port) = (
            node.folder_of(65534, "postgres"),
            std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port(),
        );
        let as_nobody = |script: &str| {
            let mut command = Command::new("/bin/sh");
            command
                .uid(65534)
                .gid(65534)
                .current_dir(&dir)
                .args(["-ec", &format!("PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1):$PATH; {script}")]);
            command
        };
        as_nobody(
            "echo secret >password; initdb -D data -U gpueff --pwfile=password --no-sync -E UTF8 --no-locale
             echo 'hostssl all all 127.0.0.1/32 scram-sha-256' >data/pg_hba.conf
             openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout data/server.key -out data/server.crt
             chmod 600 data/server.key; cp data/server.crt root.crt",
        )
        .succeeds();
        let mut serve =
            as_nobody(&format!("exec postgres -D data -h 127.0.0.1 -p {port} -k '' -c ssl=on -c fsync=off 2>log"));
        let server = Self { process: Owned(serve.spawn().unwrap()), port };
        eventually("the server answers", || server.psql("postgres", "SELECT 1").finished().status.success());
        server
    }

    fn psql(&self, database: &str, select: &str) -> Command {
        let mut psql = Command::new("psql");
        psql.args(["-XAt", &self.url(database, "sslmode=require"), "-c", select]);
        psql
    }

    fn url(&self, database: &str, options: &str) -> String {
        format!("postgres://gpueff:secret@localhost:{}/{database}?{options}", self.port)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        crate::support::node::signal(self.process.0.id(), nix::sys::signal::Signal::SIGINT);
        let _ = self.process.0.wait();
    }
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn postgresql_gives_the_same_figures_and_views_over_tls() {
    let node = Node::new().open_to_users();
    let server = Server::start(&node);
    let verified = format!("sslmode=verify-full&sslrootcert={}", node.path("postgres/root.crt").display());
    assert_says(&node.gpueff(&format!("usage --db {}", server.url("postgres", ""))).fails(), "run gpueff collect");
    check_database(&node, &server.url("postgres", &verified));

    let usage = |url: String| node.as_user(ALICE, &format!("usage --db {url}"));
    for (url, said) in [
        (server.url("postgres", "sslmode=verify-full"), "certificate"),
        (server.url("postgres", &verified).replace("localhost", "127.0.0.1"), "certificate"),
        (server.url("postgres", "sslmode=disable"), "no encryption"),
        (server.url("postgres", "").replace(":secret", ":secret2"), "password authentication failed"),
    ] {
        let refusal = usage(url).fails();
        assert!(refusal.contains(said) && !refusal.contains("secret"), "{refusal}");
    }
    assert_says(
        &usage(server.url("postgres", "").replace(":secret", "")).env("PGPASSWORD", "secret").succeeds(),
        "alice",
    );

    server.psql("postgres", "CREATE DATABASE cookbook").succeeds();
    let mut records = history_with_oddities();
    records[0].job.name = Some("a\0b".into());
    write_all(&node.path("spool"), &records);
    node.gpueff(&format!("collect --db {} ../spool", server.url("cookbook", ""))).succeeds();
    for select in cookbook().iter().filter(|select| !select.contains("job_samples")) {
        assert_ne!(server.psql("cookbook", select).succeeds(), "", "{select}");
    }
    assert_eq!(server.psql("cookbook", "SELECT pg_typeof(started_at), extract(epoch FROM ended_at - started_at)::int FROM jobs WHERE job_id = '1'").succeeds(), "timestamp with time zone|36000\n");
}
