"""The history's format, as the statements that make each version from the one before.

A released version's statements never change. To change the format, append a migration, and keep a sample of
the new version in tests/release/formats. The comments are stored in the file, for whoever opens it by hand.
"""

APPLICATION_ID = int.from_bytes(b"Tokm")

VERSION_1 = (
    """CREATE TABLE requests (  -- one row for each; docs/accounting.md defines the figures
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL,
        ended_at REAL NOT NULL,  -- Unix time, as all times are
        seconds REAL NOT NULL,
        model TEXT NOT NULL,
        outcome TEXT NOT NULL,
        key TEXT,  -- the API key's name
        replica TEXT,
        client TEXT NOT NULL,
        client_id_digest TEXT,
        trace_id TEXT,
        -- of a refusal
        status INTEGER,
        code TEXT,
        param TEXT,
        -- of any other request
        finish TEXT,
        setup TEXT,
        ctx INTEGER,
        sequences INTEGER,  -- its prompts times their choices
        depth INTEGER,
        time_to_first_token REAL,
        longest_gap REAL,
        mean_batch REAL,
        prompt_tokens INTEGER,
        cached_prompt_tokens INTEGER,
        late_prompt_tokens INTEGER,
        completion_tokens INTEGER,
        decode_tokens INTEGER,
        drafted_tokens INTEGER,
        accepted_tokens INTEGER,
        queue_seconds REAL,
        prefill_seconds REAL,
        decode_seconds REAL,
        cause_preparing REAL,
        cause_model_load REAL,
        cause_waiting REAL,
        cause_own_prefill REAL,
        cause_own_decode REAL,
        cause_others_prefill REAL,
        cause_others_decode REAL,
        cause_other_models REAL,
        cause_preempted REAL,
        cause_unfinished_step REAL
    )""",
    # It holds every column that a listing filters or sorts by, so only the rows that are listed are read.
    "CREATE INDEX requests_by_time ON requests (ended_at, seconds, outcome, model, key)",
    "CREATE INDEX requests_by_id ON requests (id)",
    "CREATE INDEX requests_by_client_id ON requests (client_id_digest) WHERE client_id_digest IS NOT NULL",
    "CREATE INDEX requests_by_trace ON requests (trace_id) WHERE trace_id IS NOT NULL",
    "CREATE INDEX refusals ON requests (outcome) WHERE outcome = 'refused'",
    """CREATE TABLE totals (  -- sums of every request that was ever written, so they outlast its row
        day TEXT NOT NULL,  -- in UTC
        model TEXT NOT NULL,
        setup TEXT NOT NULL,  -- empty if the model had not loaded, and for refusals
        key TEXT NOT NULL,  -- empty without one, and for refusals
        client TEXT NOT NULL,
        outcome TEXT NOT NULL,
        depth INTEGER NOT NULL,  -- the band's lower bound
        batch INTEGER NOT NULL,  -- likewise; 0 for requests that did not decode
        requests INTEGER NOT NULL DEFAULT 0,
        sequences INTEGER NOT NULL DEFAULT 0,
        objectives_met INTEGER NOT NULL DEFAULT 0,
        objectives_missed INTEGER NOT NULL DEFAULT 0,
        first_tokens INTEGER NOT NULL DEFAULT 0,  -- requests that had one
        first_token_seconds REAL NOT NULL DEFAULT 0,
        batch_tokens REAL NOT NULL DEFAULT 0,  -- mean batch times decode tokens
        prompt_tokens INTEGER NOT NULL DEFAULT 0,
        cached_prompt_tokens INTEGER NOT NULL DEFAULT 0,
        late_prompt_tokens INTEGER NOT NULL DEFAULT 0,
        completion_tokens INTEGER NOT NULL DEFAULT 0,
        decode_tokens INTEGER NOT NULL DEFAULT 0,
        drafted_tokens INTEGER NOT NULL DEFAULT 0,
        accepted_tokens INTEGER NOT NULL DEFAULT 0,
        queue_seconds REAL NOT NULL DEFAULT 0,
        prefill_seconds REAL NOT NULL DEFAULT 0,
        decode_seconds REAL NOT NULL DEFAULT 0,
        cause_preparing REAL NOT NULL DEFAULT 0,
        cause_model_load REAL NOT NULL DEFAULT 0,
        cause_waiting REAL NOT NULL DEFAULT 0,
        cause_own_prefill REAL NOT NULL DEFAULT 0,
        cause_own_decode REAL NOT NULL DEFAULT 0,
        cause_others_prefill REAL NOT NULL DEFAULT 0,
        cause_others_decode REAL NOT NULL DEFAULT 0,
        cause_other_models REAL NOT NULL DEFAULT 0,
        cause_preempted REAL NOT NULL DEFAULT 0,
        cause_unfinished_step REAL NOT NULL DEFAULT 0,
        PRIMARY KEY (day, model, setup, key, client, outcome, depth, batch)
    ) WITHOUT ROWID""",
    """CREATE TABLE cells (  -- sums over requests whose plain steps had nearly the same depth and rows
        setup TEXT NOT NULL,
        phase TEXT NOT NULL,
        depth_bin INTEGER NOT NULL,  -- round(3 log2(depth + 256))
        rows_bin INTEGER NOT NULL,  -- round(3 log2(rows)): of one step in decode, of all in prefill
        day TEXT NOT NULL,
        requests INTEGER NOT NULL,
        log_speed REAL NOT NULL,  -- ln(rows a second)
        log_speed_squared REAL NOT NULL,
        log_depth REAL NOT NULL,  -- ln(depth + 256)
        log_rows REAL NOT NULL,
        PRIMARY KEY (setup, phase, depth_bin, rows_bin, day)
    ) WITHOUT ROWID""",
    """CREATE TABLE samples (  -- what the counters gained in an interval; an idle one has no row
        width INTEGER NOT NULL,  -- in seconds
        time INTEGER NOT NULL,  -- its start
        model TEXT NOT NULL,
        prompt_tokens INTEGER NOT NULL,
        cached_prompt_tokens INTEGER NOT NULL,
        late_prompt_tokens INTEGER NOT NULL,
        completion_tokens INTEGER NOT NULL,
        decode_tokens INTEGER NOT NULL,
        prefill_seconds REAL NOT NULL,
        decode_seconds REAL NOT NULL,
        engine_prefill_seconds REAL NOT NULL,
        engine_decode_seconds REAL NOT NULL,
        running_seconds REAL NOT NULL,  -- requests times seconds
        waiting_seconds REAL NOT NULL,
        waiting_choice_seconds REAL NOT NULL,
        peak_kv_usage REAL NOT NULL,
        peak_kv_tokens INTEGER NOT NULL,
        PRIMARY KEY (width, time, model)
    ) WITHOUT ROWID""",
    """CREATE TABLE setups (
        id TEXT PRIMARY KEY,
        model TEXT NOT NULL,
        parts TEXT NOT NULL,  -- a JSON object: version, weights, device, threads and more
        -- of the last server that ran it
        started_at REAL NOT NULL,
        kv_tokens INTEGER NOT NULL,
        slo_ttft REAL NOT NULL,
        slo_token_gap REAL NOT NULL
    ) WITHOUT ROWID""",
    """CREATE TABLE servers (  -- a row for each model of each server that ran
        instance_id TEXT NOT NULL,
        model TEXT NOT NULL,
        setup TEXT,  -- the last that it loaded
        started_at REAL NOT NULL,
        seen_at REAL NOT NULL,
        PRIMARY KEY (instance_id, model)
    ) WITHOUT ROWID""",
)

# For watched engines: a figure that is not told is NULL. SQLite lifts a NOT NULL only by a new table.
VERSION_2 = (
    "ALTER TABLE requests ADD COLUMN prefill_tokens INTEGER",  # NULL in older rows, whose others give it
    "ALTER TABLE requests ADD COLUMN engine TEXT",
    "ALTER TABLE requests ADD COLUMN timed_by TEXT",
    "ALTER TABLE totals RENAME TO totals_1",
    """CREATE TABLE totals (  -- sums that outlast a request's row; NULL where no engine told the figure
        day TEXT NOT NULL,  -- in UTC
        model TEXT NOT NULL,
        setup TEXT NOT NULL,  -- empty if the model had not loaded, and for refusals
        key TEXT NOT NULL,  -- empty without one, and for refusals
        client TEXT NOT NULL,
        outcome TEXT NOT NULL,  -- empty for the counters of a polled engine that lists no requests
        depth INTEGER NOT NULL,  -- the band's lower bound
        batch INTEGER NOT NULL,  -- likewise; 0 for requests that did not decode, and for watched ones
        requests INTEGER,
        sequences INTEGER,
        objectives_met INTEGER,
        objectives_missed INTEGER,
        first_tokens INTEGER,  -- requests that had one
        first_token_seconds REAL,
        batch_tokens REAL,  -- mean batch times decode tokens
        prompt_tokens INTEGER,
        cached_prompt_tokens INTEGER,
        late_prompt_tokens INTEGER,
        completion_tokens INTEGER,
        decode_tokens INTEGER,
        drafted_tokens INTEGER,
        accepted_tokens INTEGER,
        queue_seconds REAL,
        prefill_seconds REAL,
        decode_seconds REAL,
        cause_preparing REAL,
        cause_model_load REAL,
        cause_waiting REAL,
        cause_own_prefill REAL,
        cause_own_decode REAL,
        cause_others_prefill REAL,
        cause_others_decode REAL,
        cause_other_models REAL,
        cause_preempted REAL,
        cause_unfinished_step REAL,
        prefill_tokens INTEGER,
        PRIMARY KEY (day, model, setup, key, client, outcome, depth, batch)
    ) WITHOUT ROWID""",
    "INSERT INTO totals SELECT *, prompt_tokens - cached_prompt_tokens - late_prompt_tokens FROM totals_1",
    "DROP TABLE totals_1",
    "ALTER TABLE samples RENAME TO samples_1",
    """CREATE TABLE samples (  -- what the counters gained in an interval; an idle one has no row
        width INTEGER NOT NULL,  -- in seconds
        time INTEGER NOT NULL,  -- its start
        model TEXT NOT NULL,
        prompt_tokens INTEGER,
        cached_prompt_tokens INTEGER,
        late_prompt_tokens INTEGER,
        completion_tokens INTEGER,
        decode_tokens INTEGER,
        prefill_seconds REAL,
        decode_seconds REAL,
        engine_prefill_seconds REAL,
        engine_decode_seconds REAL,
        running_seconds REAL,  -- requests times seconds
        waiting_seconds REAL,
        waiting_choice_seconds REAL,
        peak_kv_usage REAL,
        peak_kv_tokens INTEGER,
        prefill_tokens INTEGER,
        active_seconds REAL,
        PRIMARY KEY (width, time, model)
    ) WITHOUT ROWID""",
    """INSERT INTO samples
        SELECT *, prompt_tokens - cached_prompt_tokens - late_prompt_tokens, running_seconds + waiting_seconds
        FROM samples_1""",
    "DROP TABLE samples_1",
)

# For images, and for requests without output. In older rows these are NULL.
VERSION_3 = (
    "ALTER TABLE requests ADD COLUMN cause_own_images REAL",
    "ALTER TABLE requests ADD COLUMN cause_others_images REAL",
    "ALTER TABLE requests ADD COLUMN expects_output INTEGER",
    "ALTER TABLE totals ADD COLUMN cause_own_images REAL",
    "ALTER TABLE totals ADD COLUMN cause_others_images REAL",
)

MIGRATIONS = (VERSION_1, VERSION_2, VERSION_3)  # a file's `user_version` says how many it has had
