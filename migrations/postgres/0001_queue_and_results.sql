-- pitcher's own tables. Times that end in _ms are milliseconds since 1970.

-- Who is master of each job. Every write checks the epoch. A name that starts with @ is a part of a job.
CREATE TABLE IF NOT EXISTS pitcher_lease (
  job_name VARCHAR(150) NOT NULL PRIMARY KEY,
  epoch BIGINT NOT NULL,
  node_id VARCHAR(36)
);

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
);

-- What operators have asked for. A row is open until it is carried out, and a pause until it ends.
CREATE TABLE IF NOT EXISTS pitcher_audit (
  audit_id UUID NOT NULL PRIMARY KEY,
  job_name VARCHAR(100) NOT NULL,
  action VARCHAR(10) NOT NULL,
  detail TEXT NOT NULL,
  operator VARCHAR(255) NOT NULL,
  asked_at TIMESTAMPTZ NOT NULL,
  done_at TIMESTAMPTZ,
  affected BIGINT,
  error TEXT
);
CREATE INDEX IF NOT EXISTS pitcher_audit_open ON pitcher_audit (job_name, done_at);

-- The relays that are stuck, and whose listener has been told.
CREATE TABLE IF NOT EXISTS pitcher_alarm (
  job_name VARCHAR(100) NOT NULL PRIMARY KEY
);

-- How many messages ended between two heartbeats, for the last day.
CREATE TABLE IF NOT EXISTS pitcher_throughput (
  job_name VARCHAR(100) NOT NULL,
  at_ms BIGINT NOT NULL,
  sent BIGINT NOT NULL,
  failed BIGINT NOT NULL,
  PRIMARY KEY (job_name, at_ms)
);

-- The time up to which each schedule has been served.
CREATE TABLE IF NOT EXISTS pitcher_schedule (
  job_name VARCHAR(100) NOT NULL PRIMARY KEY,
  served_ms BIGINT NOT NULL
);

-- The job instances that pitcher launched. It touches no others.
CREATE TABLE IF NOT EXISTS pitcher_instance (
  job_instance_id BIGINT NOT NULL PRIMARY KEY,
  job_name VARCHAR(100) NOT NULL,
  origin VARCHAR(10) NOT NULL,
  job_execution_id BIGINT NOT NULL,
  handed_over BIGINT NOT NULL,
  failures BIGINT NOT NULL,
  retry_ms BIGINT NOT NULL,
  finished_ms BIGINT
);
CREATE INDEX IF NOT EXISTS pitcher_instance_finished ON pitcher_instance (job_name, origin, finished_ms);
CREATE INDEX IF NOT EXISTS pitcher_instance_latest ON pitcher_instance (job_name, job_execution_id);

-- The durable queue: messages in immutable chunks, and what has happened to them since.
CREATE TABLE IF NOT EXISTS pitcher_chunk (
  job_instance_id BIGINT NOT NULL,
  chunk_no BIGINT NOT NULL,
  job_name VARCHAR(100) NOT NULL,
  read_ms BIGINT NOT NULL,
  unsettled BIGINT NOT NULL,
  messages BYTEA NOT NULL,
  PRIMARY KEY (job_instance_id, chunk_no)
);

CREATE TABLE IF NOT EXISTS pitcher_journal (
  job_instance_id BIGINT NOT NULL,
  chunk_no BIGINT NOT NULL,
  entry_no BIGINT NOT NULL,
  events BYTEA NOT NULL,
  PRIMARY KEY (job_instance_id, chunk_no, entry_no)
);

-- These arrive compressed.
ALTER TABLE pitcher_chunk ALTER messages SET STORAGE EXTERNAL;
ALTER TABLE pitcher_journal ALTER events SET STORAGE EXTERNAL;

-- A row for each message that has ended.
CREATE TABLE IF NOT EXISTS pitcher_result (
  message_id UUID NOT NULL PRIMARY KEY,
  job_name VARCHAR(100) NOT NULL,
  job_instance_id BIGINT NOT NULL,
  source_key TEXT NOT NULL,
  status VARCHAR(12) NOT NULL,
  gateway VARCHAR(100) NOT NULL,
  attempts BIGINT NOT NULL,
  response TEXT NOT NULL,
  payload TEXT NOT NULL,
  completed_at TIMESTAMPTZ NOT NULL,
  receipt TEXT,
  replay_of UUID,
  no_replay VARCHAR(10)
) WITH (toast_tuple_target = 8160); -- Compressing a row of a few kilobytes would cost more than sending it.

-- Where to look in pitcher_result: each row names a run of results that share a term, such as a recipient.
CREATE TABLE IF NOT EXISTS pitcher_lookup (
  job_name VARCHAR(100) COLLATE "C" NOT NULL,
  day BIGINT NOT NULL,
  term BIGINT NOT NULL,
  last_id UUID NOT NULL,
  job_instance_id BIGINT NOT NULL,
  first_id UUID NOT NULL,
  results BIGINT NOT NULL,
  PRIMARY KEY (job_name, day, term, last_id, job_instance_id)
);

-- Spring Batch has no indexes for listing executions, not even on its foreign keys.
CREATE INDEX IF NOT EXISTS pitcher_execution_by_status ON BATCH_JOB_EXECUTION (STATUS, JOB_EXECUTION_ID);
CREATE INDEX IF NOT EXISTS pitcher_instance_by_job ON BATCH_JOB_INSTANCE (JOB_NAME, JOB_INSTANCE_ID);
CREATE INDEX IF NOT EXISTS pitcher_execution_by_instance ON BATCH_JOB_EXECUTION (JOB_INSTANCE_ID);
CREATE INDEX IF NOT EXISTS pitcher_params_by_execution ON BATCH_JOB_EXECUTION_PARAMS (JOB_EXECUTION_ID);
CREATE INDEX IF NOT EXISTS pitcher_step_by_execution ON BATCH_STEP_EXECUTION (JOB_EXECUTION_ID);

-- Work that waits for a worker, or that one is doing. The broker only carries these names.
CREATE TABLE IF NOT EXISTS pitcher_ticket (
  name VARCHAR(150) NOT NULL PRIMARY KEY,
  job_name VARCHAR(100) NOT NULL,
  published_ms BIGINT NOT NULL,
  ending TEXT
);

-- Delivery receipts that came before their message's result was written.
CREATE TABLE IF NOT EXISTS pitcher_receipt (
  message_id UUID NOT NULL,
  gateway VARCHAR(100) NOT NULL,
  status VARCHAR(12) NOT NULL,
  detail TEXT NOT NULL,
  received_ms BIGINT NOT NULL,
  PRIMARY KEY (message_id, gateway, status)
);

-- One row: the last migration applied, and what tells this repository from any other.
CREATE TABLE IF NOT EXISTS pitcher_schema (
  version BIGINT NOT NULL,
  repository_id VARCHAR(36) NOT NULL PRIMARY KEY
);
