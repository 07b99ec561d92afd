-- pitcher's own tables. Times that end in _ms are milliseconds since 1970.

-- Who is master of each job. Every write checks the epoch. A name that starts with @ is a part of a job.
CREATE TABLE IF NOT EXISTS pitcher_lease (
  job_name VARCHAR(150) NOT NULL PRIMARY KEY,
  epoch BIGINT NOT NULL,
  node_id VARCHAR(36)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- Each process and its role in each job. The database's clock sets these times.
CREATE TABLE IF NOT EXISTS pitcher_node (
  job_name VARCHAR(150) NOT NULL,
  node_id VARCHAR(36) NOT NULL,
  role VARCHAR(10) NOT NULL,
  host VARCHAR(255) NOT NULL,
  pid BIGINT NOT NULL,
  seen_ms BIGINT NOT NULL,
  expires_ms BIGINT NOT NULL,
  polled_ms BIGINT NOT NULL,
  gateways TEXT NOT NULL,
  PRIMARY KEY (job_name, node_id)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- What operators have asked for. A row is open until it is carried out, and a pause until it ends.
CREATE TABLE IF NOT EXISTS pitcher_audit (
  audit_id CHAR(36) CHARACTER SET ascii COLLATE ascii_bin NOT NULL PRIMARY KEY,
  job_name VARCHAR(100) NOT NULL,
  action VARCHAR(10) NOT NULL,
  detail TEXT NOT NULL,
  operator VARCHAR(255) NOT NULL,
  asked_at DATETIME(6) NOT NULL,
  done_at DATETIME(6),
  affected BIGINT,
  error TEXT,
  INDEX pitcher_audit_open (job_name, done_at)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The relays that are stuck, and whose listener has been told.
CREATE TABLE IF NOT EXISTS pitcher_alarm (
  job_name VARCHAR(100) NOT NULL PRIMARY KEY
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- How many messages ended between two heartbeats, for the last day.
CREATE TABLE IF NOT EXISTS pitcher_throughput (
  job_name VARCHAR(100) NOT NULL,
  at_ms BIGINT NOT NULL,
  sent BIGINT NOT NULL,
  failed BIGINT NOT NULL,
  PRIMARY KEY (job_name, at_ms)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The time up to which each schedule has been served.
CREATE TABLE IF NOT EXISTS pitcher_schedule (
  job_name VARCHAR(100) NOT NULL PRIMARY KEY,
  served_ms BIGINT NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The job instances that pitcher launched. It touches no others.
CREATE TABLE IF NOT EXISTS pitcher_instance (
  job_instance_id BIGINT NOT NULL PRIMARY KEY,
  job_name VARCHAR(100) NOT NULL,
  origin VARCHAR(10) NOT NULL,
  job_execution_id BIGINT NOT NULL,
  handed_over BIGINT NOT NULL,
  failures BIGINT NOT NULL,
  retry_ms BIGINT NOT NULL,
  finished_ms BIGINT,
  INDEX pitcher_instance_finished (job_name, origin, finished_ms),
  INDEX pitcher_instance_latest (job_name, job_execution_id)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The durable queue: messages in immutable chunks, and what has happened to them since.
CREATE TABLE IF NOT EXISTS pitcher_chunk (
  job_instance_id BIGINT NOT NULL,
  chunk_no BIGINT NOT NULL,
  job_name VARCHAR(100) NOT NULL,
  read_ms BIGINT NOT NULL,
  unsettled BIGINT NOT NULL,
  messages LONGBLOB NOT NULL,
  PRIMARY KEY (job_instance_id, chunk_no)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS pitcher_journal (
  job_instance_id BIGINT NOT NULL,
  chunk_no BIGINT NOT NULL,
  entry_no BIGINT NOT NULL,
  events LONGBLOB NOT NULL,
  PRIMARY KEY (job_instance_id, chunk_no, entry_no)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- A row for each message that has ended.
CREATE TABLE IF NOT EXISTS pitcher_result (
  message_id CHAR(36) CHARACTER SET ascii COLLATE ascii_bin NOT NULL PRIMARY KEY,
  job_name VARCHAR(100) NOT NULL,
  job_instance_id BIGINT NOT NULL,
  source_key TEXT NOT NULL,
  status VARCHAR(12) NOT NULL,
  gateway VARCHAR(100) NOT NULL,
  attempts BIGINT NOT NULL,
  response TEXT NOT NULL,
  payload LONGTEXT NOT NULL,
  completed_at DATETIME(6) NOT NULL,
  receipt TEXT,
  replay_of CHAR(36) CHARACTER SET ascii COLLATE ascii_bin,
  no_replay VARCHAR(10)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- Where to look in pitcher_result: each row names a run of results that share a term, such as a recipient.
CREATE TABLE IF NOT EXISTS pitcher_lookup (
  job_name VARCHAR(100) NOT NULL,
  day BIGINT NOT NULL,
  term BIGINT NOT NULL,
  last_id CHAR(36) CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
  job_instance_id BIGINT NOT NULL,
  first_id CHAR(36) CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
  results BIGINT NOT NULL,
  PRIMARY KEY (job_name, day, term, last_id, job_instance_id)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- For listing executions. MySQL has no CREATE INDEX IF NOT EXISTS.
SET @ddl = IF(EXISTS (SELECT 1 FROM information_schema.STATISTICS
    WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = 'BATCH_JOB_EXECUTION' AND INDEX_NAME = 'pitcher_execution_by_status'),
  'DO 0', 'CREATE INDEX pitcher_execution_by_status ON BATCH_JOB_EXECUTION (STATUS, JOB_EXECUTION_ID)');
PREPARE ddl FROM @ddl;
EXECUTE ddl;
SET @ddl = IF(EXISTS (SELECT 1 FROM information_schema.STATISTICS
    WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = 'BATCH_JOB_INSTANCE' AND INDEX_NAME = 'pitcher_instance_by_job'),
  'DO 0', 'CREATE INDEX pitcher_instance_by_job ON BATCH_JOB_INSTANCE (JOB_NAME, JOB_INSTANCE_ID)');
PREPARE ddl FROM @ddl;
EXECUTE ddl;

-- Work that waits for a worker, or that one is doing. The broker only carries these names.
CREATE TABLE IF NOT EXISTS pitcher_ticket (
  name VARCHAR(150) NOT NULL PRIMARY KEY,
  job_name VARCHAR(100) NOT NULL,
  published_ms BIGINT NOT NULL,
  ending TEXT
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- Delivery receipts that came before their message's result was written.
CREATE TABLE IF NOT EXISTS pitcher_receipt (
  message_id CHAR(36) CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
  gateway VARCHAR(100) NOT NULL,
  status VARCHAR(12) NOT NULL,
  detail TEXT NOT NULL,
  received_ms BIGINT NOT NULL,
  PRIMARY KEY (message_id, gateway, status)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- One row: the last migration applied, and what tells this repository from any other.
CREATE TABLE IF NOT EXISTS pitcher_schema (
  version BIGINT NOT NULL,
  repository_id VARCHAR(36) NOT NULL PRIMARY KEY
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
