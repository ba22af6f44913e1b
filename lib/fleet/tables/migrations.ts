// The fleet's schema. A released migration never changes: add another at the end.

const first = `
CREATE TABLE vmfork.secrets (name text PRIMARY KEY, value text NOT NULL);

-- A row is one life of a host. One that was declared dead joins again under a new id.
CREATE TABLE vmfork.hosts (
  id text PRIMARY KEY,
  name text NOT NULL,
  address text NOT NULL,
  port integer NOT NULL,
  version text NOT NULL,
  origin text NOT NULL,
  state text NOT NULL DEFAULT 'ready' CHECK (state IN ('ready', 'draining', 'dead')),
  capacity_mib integer NOT NULL CHECK (capacity_mib > 0),
  reserved_mib integer NOT NULL DEFAULT 0,
  available_mib integer NOT NULL,
  sandboxes integer NOT NULL DEFAULT 0,
  joined_at timestamptz NOT NULL DEFAULT now(),
  lease_ends timestamptz NOT NULL,
  CONSTRAINT has_room CHECK (reserved_mib <= capacity_mib)
) WITH (fillfactor = 50);

CREATE TABLE vmfork.sandboxes (
  id text COLLATE "C" PRIMARY KEY,
  name text COLLATE "C",
  state text NOT NULL CHECK (state IN ('starting', 'running', 'paused', 'ended')),
  host text REFERENCES vmfork.hosts,
  epoch integer NOT NULL DEFAULT 1,
  memory_mib integer NOT NULL,
  origin text NOT NULL,
  source text,
  saved text,
  needs text[] NOT NULL,
  run text NOT NULL,
  facts jsonb NOT NULL,
  created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  ended_at timestamptz,
  reason text,
  error text,
  CHECK ((host IS NOT NULL) = (state IN ('starting', 'running'))),
  CHECK (state <> 'paused' OR saved IS NOT NULL)
);
CREATE UNIQUE INDEX name_is_free ON vmfork.sandboxes (name) WHERE state <> 'ended';
CREATE INDEX ON vmfork.sandboxes (host) WHERE host IS NOT NULL;
CREATE INDEX ON vmfork.sandboxes ((facts->>'expiresAt') COLLATE "C") WHERE state = 'paused';

-- The snapshots that the fleet has put in the bucket, or is putting there.
CREATE TABLE vmfork.objects (
  id text PRIMARY KEY,
  info jsonb NOT NULL,
  is_portable boolean NOT NULL,
  unused_since timestamptz
);
CREATE TABLE vmfork.names (
  name text PRIMARY KEY,
  object text NOT NULL REFERENCES vmfork.objects,
  kept_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON vmfork.names (object);
CREATE TABLE vmfork.cached (
  object text REFERENCES vmfork.objects ON DELETE CASCADE,
  host text REFERENCES vmfork.hosts ON DELETE CASCADE,
  PRIMARY KEY (object, host)
);
CREATE TABLE vmfork.checkpoints (
  id text PRIMARY KEY,
  host text NOT NULL REFERENCES vmfork.hosts ON DELETE CASCADE,
  needs text[] NOT NULL,
  expires_at timestamptz NOT NULL
);

CREATE TABLE vmfork.records (
  id text PRIMARY KEY,
  number bigint GENERATED ALWAYS AS IDENTITY,
  kind text NOT NULL CHECK (kind IN ('run', 'snapshot')),
  parent text,
  vm text COLLATE "C",
  name text,
  created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  ended_at timestamptz,
  reason text,
  error text,
  metadata jsonb NOT NULL DEFAULT '{}',
  timings jsonb NOT NULL DEFAULT '{}',
  details jsonb
);
CREATE INDEX ON vmfork.records (parent);
CREATE INDEX ON vmfork.records (vm, number);

CREATE TABLE vmfork.templates (
  id text PRIMARY KEY,
  name text NOT NULL UNIQUE,
  record json NOT NULL,
  revision integer NOT NULL DEFAULT 1,
  created_at timestamptz NOT NULL DEFAULT now()
);
CREATE TABLE vmfork.files (
  template text REFERENCES vmfork.templates ON DELETE CASCADE,
  path text,
  value json NOT NULL,
  blob text,
  touched_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (template, path)
);
CREATE TABLE vmfork.parts (
  blob text,
  index integer,
  bytes bytea NOT NULL,
  created_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (blob, index)
);

-- A host's reserved memory and a run's end follow the sandbox's row, so no statement can forget them.
CREATE FUNCTION vmfork.follow_owner() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  IF OLD.host IS NOT DISTINCT FROM NEW.host THEN RETURN NULL; END IF;
  IF OLD.host IS NOT NULL THEN
    UPDATE vmfork.hosts SET reserved_mib = reserved_mib - OLD.memory_mib, sandboxes = sandboxes - 1
      WHERE id = OLD.host;
    UPDATE vmfork.records SET ended_at = now(), reason = coalesce(NEW.reason, 'suspended'), error = NEW.error
      WHERE id = OLD.run;
  END IF;
  IF NEW.host IS NOT NULL THEN
    UPDATE vmfork.hosts SET reserved_mib = reserved_mib + NEW.memory_mib, sandboxes = sandboxes + 1
      WHERE id = NEW.host;
  END IF;
  RETURN NULL;
END $$;
CREATE TRIGGER follow_owner AFTER INSERT OR DELETE OR UPDATE OF host ON vmfork.sandboxes
  FOR EACH ROW EXECUTE FUNCTION vmfork.follow_owner();

-- As a trigger it also sees the claims that committed while the host's row was being waited for.
CREATE FUNCTION vmfork.lose_sandboxes() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  UPDATE vmfork.sandboxes SET state = 'ended', host = NULL, ended_at = now(), reason = 'lost',
      error = 'its host ' || NEW.name || ' was lost' || coalesce(', and it was last saved as ' || saved, '')
    WHERE host = NEW.id;
  DELETE FROM vmfork.checkpoints WHERE host = NEW.id;
  RETURN NULL;
END $$;
CREATE TRIGGER lose_sandboxes AFTER UPDATE OF state ON vmfork.hosts
  FOR EACH ROW WHEN (NEW.state = 'dead') EXECUTE FUNCTION vmfork.lose_sandboxes();
`;

export const migrations: readonly string[] = [first];
