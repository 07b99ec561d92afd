-- The PostgreSQL table that one_table.toml reads. docs/recipe.md explains both.
CREATE TABLE outbox (
  id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  kind       text NOT NULL CHECK (kind IN ('otp', 'notice', 'advert')),
  phone      text NOT NULL,
  msg        text NOT NULL,
  campaign   integer,
  send_at    timestamptz NOT NULL DEFAULT now(),
  created_at timestamptz NOT NULL DEFAULT now()
);

-- Each job polls for the rows of one kind, in the order of their ids.
CREATE INDEX outbox_by_kind ON outbox (kind, id);
