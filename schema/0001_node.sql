-- What only a node's database has. Times in milliseconds are on the node clock, which never steps.

-- The node clock is the boot clock plus this offset.
CREATE TABLE boots (
    boot_id TEXT PRIMARY KEY,
    offset_ms INTEGER NOT NULL
) WITHOUT ROWID;

-- One attempt of one job on this node. The prolog writes `launch`, the sampler `observed`, the epilog `ending`.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    cluster TEXT,
    job_id TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    node TEXT NOT NULL,
    start_ms INTEGER NOT NULL,
    end_ms INTEGER,
    unix_offset_ms INTEGER NOT NULL,
    finished INTEGER NOT NULL DEFAULT 0,
    launch TEXT NOT NULL,
    observed TEXT NOT NULL DEFAULT '{}',
    ending TEXT NOT NULL DEFAULT '{}'
);
CREATE INDEX runs_by_job ON runs (job_id);
CREATE INDEX runs_unfinished ON runs (id) WHERE finished = 0;

CREATE TABLE gpus (
    id INTEGER PRIMARY KEY,
    uuid TEXT NOT NULL UNIQUE
);

-- A run owns a GPU's samples that lie inside the window.
CREATE TABLE holdings (
    id INTEGER PRIMARY KEY,
    run_id INTEGER NOT NULL,
    gpu_id INTEGER,
    gpu_index INTEGER,
    allocated INTEGER NOT NULL,
    shared INTEGER NOT NULL,
    from_ms INTEGER NOT NULL,
    to_ms INTEGER,
    granted TEXT NOT NULL
);
CREATE INDEX holdings_by_run ON holdings (run_id);

-- An unfinished holding's samples so far, folded.
CREATE TABLE folds (
    holding_id INTEGER PRIMARY KEY,
    fold BLOB NOT NULL
);

-- Whole samples until they are folded: those that were stored together, each with its GPU's UUID.
CREATE TABLE journal (
    end_ms INTEGER NOT NULL, -- the latest
    samples BLOB NOT NULL
);

-- Keyed by time first, so that a tick dirties one page. Integers take less room than reals.
CREATE TABLE samples (
    end_ms INTEGER NOT NULL,
    gpu_id INTEGER NOT NULL,
    length_ms INTEGER NOT NULL,
    measured_ms INTEGER NOT NULL,
    util_pct_x100 INTEGER,
    util_max_pct INTEGER,
    memory_util_pct INTEGER,
    memory_mean_mib INTEGER,
    memory_peak_mib INTEGER,
    power_w_x10 INTEGER,
    temperature_c INTEGER,
    sm_clock_mhz INTEGER,
    memory_clock_mhz INTEGER,
    sm_active_pct_x10 INTEGER,
    tensor_pct_x10 INTEGER,
    dram_pct_x10 INTEGER,
    PRIMARY KEY (end_ms, gpu_id)
) WITHOUT ROWID;

-- Finished records on their way out.
CREATE TABLE deliveries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    run_id INTEGER NOT NULL,
    destination TEXT NOT NULL,
    uid INTEGER NOT NULL,
    queued_ms INTEGER NOT NULL,
    due_ms INTEGER NOT NULL,
    tries INTEGER NOT NULL DEFAULT 0,
    progress TEXT NOT NULL DEFAULT '{}',
    last_error TEXT,
    record BLOB NOT NULL
);

CREATE VIEW job_samples AS
SELECT r.cluster, r.job_id, r.attempt, r.node, g.uuid AS gpu_uuid, h.gpu_index, h.shared AS with_other_jobs,
       strftime('%Y-%m-%d %H:%M:%f', (s.end_ms - s.length_ms + r.unix_offset_ms) / 1000.0, 'unixepoch') AS started_at,
       strftime('%Y-%m-%d %H:%M:%f', (s.end_ms + r.unix_offset_ms) / 1000.0, 'unixepoch') AS ended_at,
       (s.end_ms - r.start_ms) / 1000.0 AS elapsed_s,
       s.length_ms / 1000.0 AS length_s,
       s.measured_ms / 1000.0 AS measured_s,
       s.util_pct_x100 / 100.0 AS util_pct,
       s.util_max_pct, s.memory_util_pct, s.memory_mean_mib, s.memory_peak_mib,
       s.power_w_x10 / 10.0 AS power_w,
       s.temperature_c, s.sm_clock_mhz, s.memory_clock_mhz,
       s.sm_active_pct_x10 / 10.0 AS sm_active_pct,
       s.tensor_pct_x10 / 10.0 AS tensor_pct,
       s.dram_pct_x10 / 10.0 AS dram_pct
FROM runs r
CROSS JOIN holdings h ON h.run_id = r.id AND h.allocated
CROSS JOIN gpus g ON g.id = h.gpu_id
CROSS JOIN samples s ON s.end_ms > h.from_ms AND s.end_ms <= coalesce(h.to_ms, r.end_ms, 9223372036854775807)
                    AND s.gpu_id = h.gpu_id AND s.end_ms - s.length_ms >= h.from_ms;
