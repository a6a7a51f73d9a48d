-- What a node's database and a cluster's have in common. The views are the stable interface; tables may change.

CREATE TABLE attempts (
    id INTEGER PRIMARY KEY,
    cluster TEXT,
    job_id TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    uid INTEGER NOT NULL,
    user_name TEXT,
    account TEXT,
    partition_name TEXT,
    job_name TEXT,
    array_job_id INTEGER,
    array_task_id INTEGER,
    het_job_id INTEGER,
    het_offset INTEGER,
    node_list TEXT NOT NULL,
    nodes INTEGER NOT NULL,
    nodes_reported INTEGER NOT NULL,
    state TEXT NOT NULL,
    exit_code INTEGER,
    started_at REAL, -- Unix seconds
    ended_at REAL,
    elapsed_s REAL,
    gpus INTEGER NOT NULL,
    gpu_model TEXT,
    gpu_hours REAL,
    busy_gpu_hours REAL,
    idle_gpu_hours REAL,
    unmeasured_gpu_hours REAL,
    coverage_pct REAL NOT NULL,
    util_mean_pct REAL,
    memory_peak_mib REAL,
    energy_j REAL,
    energy_coverage_pct REAL NOT NULL,
    cost REAL,
    co2_kg REAL,
    findings TEXT NOT NULL
);
CREATE INDEX attempts_by_job ON attempts (job_id);
CREATE INDEX attempts_by_array ON attempts (array_job_id, array_task_id) WHERE array_job_id IS NOT NULL;
CREATE INDEX attempts_by_het_job ON attempts (het_job_id) WHERE het_job_id IS NOT NULL;
CREATE INDEX attempts_unsettled ON attempts (ended_at) WHERE state IN ('running', 'ended');

-- What `usage` and `jobs` scan: each attempt's GPU-hours by node and model, packed (src/store/ledger/charges.rs).
CREATE TABLE charge_blocks (
    block INTEGER PRIMARY KEY,
    first_unix_s INTEGER NOT NULL,
    last_unix_s INTEGER NOT NULL,
    charges BLOB NOT NULL
);
CREATE TABLE charge_names (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE
);

-- One node's record (src/store/packed.rs).
CREATE TABLE attempt_records (
    attempt_id INTEGER NOT NULL,
    record BLOB NOT NULL
);
CREATE INDEX attempt_records_by_attempt ON attempt_records (attempt_id);

CREATE TABLE attempt_gpus (
    attempt_id INTEGER NOT NULL,
    node TEXT NOT NULL,
    gpu_uuid TEXT,
    gpu_index INTEGER,
    mig_instance INTEGER,
    slurm_index INTEGER,
    gpu_model TEXT,
    resolved_by TEXT NOT NULL,
    allocated INTEGER NOT NULL,
    share REAL,
    gpu_hours REAL,
    idle_gpu_hours REAL,
    coverage_pct REAL NOT NULL,
    util_mean_pct REAL,
    sm_active_pct REAL,
    tensor_pct REAL,
    memory_peak_mib REAL,
    memory_total_mib REAL,
    energy_j REAL,
    temperature_max_c REAL,
    busy_sm_clock_mhz REAL,
    thermal_throttle_pct REAL,
    ecc_corrected INTEGER,
    ecc_uncorrected INTEGER,
    pcie_replays INTEGER,
    xid_errors INTEGER,
    health TEXT
);
CREATE INDEX attempt_gpus_by_attempt ON attempt_gpus (attempt_id);

CREATE TABLE attempt_findings (
    attempt_id INTEGER NOT NULL,
    code TEXT NOT NULL,
    severity TEXT NOT NULL,
    gpu_hours REAL,
    message TEXT NOT NULL
);
CREATE INDEX attempt_findings_by_attempt ON attempt_findings (attempt_id);

CREATE TABLE attempt_processes (
    attempt_id INTEGER NOT NULL,
    node TEXT NOT NULL,
    gpu_uuid TEXT,
    pid INTEGER NOT NULL,
    own INTEGER,
    service INTEGER NOT NULL,
    program TEXT,
    process_uid INTEGER,
    process_job_id TEXT,
    step TEXT,
    first_unix_s REAL NOT NULL,
    last_unix_s REAL NOT NULL,
    peak_memory_mib REAL,
    util_pct REAL
);
CREATE INDEX attempt_processes_by_attempt ON attempt_processes (attempt_id);

CREATE VIEW jobs AS
SELECT cluster, job_id, attempt, user_name, account, partition_name,
       datetime(started_at, 'unixepoch') AS started_at,
       datetime(ended_at, 'unixepoch') AS ended_at,
       gpus, gpu_hours, util_mean_pct, energy_j,
       uid, job_name, array_job_id, array_task_id, het_job_id, het_offset, state, exit_code,
       node_list, nodes, nodes_reported, elapsed_s, gpu_model, coverage_pct,
       busy_gpu_hours, idle_gpu_hours, unmeasured_gpu_hours, memory_peak_mib, energy_coverage_pct, cost, co2_kg,
       findings
FROM attempts;

CREATE VIEW job_gpus AS
SELECT a.cluster, a.job_id, a.attempt, g.node, g.gpu_uuid, g.util_mean_pct, g.memory_peak_mib, g.energy_j,
       a.user_name,
       datetime(a.started_at, 'unixepoch') AS started_at,
       datetime(a.ended_at, 'unixepoch') AS ended_at,
       g.gpu_index, g.mig_instance, g.slurm_index, g.gpu_model, g.resolved_by, g.allocated, g.share,
       g.gpu_hours, g.idle_gpu_hours, g.coverage_pct, g.sm_active_pct, g.tensor_pct, g.memory_total_mib,
       g.temperature_max_c, g.busy_sm_clock_mhz, g.thermal_throttle_pct,
       g.ecc_corrected, g.ecc_uncorrected, g.pcie_replays, g.xid_errors, g.health
FROM attempt_gpus g JOIN attempts a ON a.id = g.attempt_id;

CREATE VIEW job_findings AS
SELECT a.cluster, a.job_id, a.attempt, a.user_name, a.account,
       datetime(a.ended_at, 'unixepoch') AS ended_at,
       f.code, f.severity, f.gpu_hours, f.message
FROM attempt_findings f JOIN attempts a ON a.id = f.attempt_id;

CREATE VIEW job_processes AS
SELECT a.cluster, a.job_id, a.attempt, a.user_name, p.node, p.gpu_uuid, p.pid, p.own, p.service, p.program,
       p.process_uid, p.process_job_id, p.step,
       datetime(p.first_unix_s, 'unixepoch') AS first_seen_at,
       datetime(p.last_unix_s, 'unixepoch') AS last_seen_at,
       p.peak_memory_mib, p.util_pct
FROM attempt_processes p JOIN attempts a ON a.id = p.attempt_id;

-- Each tenant of a shared card sees the same errors, so errors are summed over whole-card jobs only.
CREATE VIEW gpu_health AS
SELECT a.cluster, g.node, g.gpu_uuid, max(g.gpu_model) AS gpu_model,
       count(*) AS jobs,
       sum(g.gpu_hours) AS gpu_hours,
       sum(CASE WHEN g.health = 'failure' THEN 1 ELSE 0 END) AS jobs_with_failure,
       sum(CASE WHEN g.health = 'warning' THEN 1 ELSE 0 END) AS jobs_with_warning,
       sum(CASE WHEN g.share = 1 THEN g.ecc_corrected END) AS ecc_corrected,
       sum(CASE WHEN g.share = 1 THEN g.ecc_uncorrected END) AS ecc_uncorrected,
       sum(CASE WHEN g.share = 1 THEN g.pcie_replays END) AS pcie_replays,
       sum(CASE WHEN g.share = 1 THEN g.xid_errors END) AS xid_errors,
       max(g.temperature_max_c) AS temperature_max_c,
       max(g.thermal_throttle_pct) AS worst_thermal_throttle_pct,
       datetime(max(CASE WHEN g.health = 'failure' THEN a.ended_at END), 'unixepoch') AS last_failure_at,
       datetime(max(a.ended_at), 'unixepoch') AS last_job_at
FROM attempt_gpus g JOIN attempts a ON a.id = g.attempt_id
WHERE g.allocated = 1 AND g.gpu_uuid IS NOT NULL
GROUP BY a.cluster, g.node, g.gpu_uuid;
