"""The tenth step of the schema: the idempotency keys of the HTTP API, how a command ended, and projects."""

_OVERLAPPING_SCHEDULES = (
    "ALTER TABLE schedules ADD COLUMN overlap INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE schedules ADD COLUMN skips TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE tasks ADD COLUMN schedule TEXT",
    "ALTER TABLE tasks ADD COLUMN key_in_schedule TEXT",
    "CREATE INDEX tasks_by_schedule ON tasks (user_id, schedule, key_in_schedule) WHERE schedule IS NOT NULL",
)

STEP = (
    *_OVERLAPPING_SCHEDULES,
    "ALTER TABLE runs ADD COLUMN is_plain_exit INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE tasks ADD COLUMN idempotency_key TEXT",
    "ALTER TABLE tasks ADD COLUMN request_digest TEXT",
    "CREATE INDEX tasks_by_idempotency_key ON tasks (user_id, idempotency_key) WHERE idempotency_key IS NOT NULL",
    """CREATE TABLE projects (
        user_id INTEGER NOT NULL REFERENCES users (id) ON DELETE CASCADE,
        name TEXT NOT NULL,
        workspace TEXT NOT NULL,
        sealed BLOB NOT NULL,
        updated_at REAL NOT NULL,
        notice TEXT NOT NULL,
        image_inputs TEXT,
        PRIMARY KEY (user_id, name)
    )""",
    """CREATE TABLE prepared_machines (
        user_id INTEGER NOT NULL,
        project TEXT NOT NULL,
        recipe TEXT NOT NULL,
        ref TEXT NOT NULL,
        snapshot_id TEXT NOT NULL REFERENCES snapshots (id) ON DELETE CASCADE,
        head_commit TEXT,
        set_up_at REAL NOT NULL,
        fetched_at REAL NOT NULL,
        updates INTEGER NOT NULL,
        PRIMARY KEY (user_id, project, recipe, ref),
        FOREIGN KEY (user_id, project) REFERENCES projects (user_id, name) ON DELETE CASCADE
    )""",
    "CREATE INDEX prepared_machines_by_snapshot ON prepared_machines (snapshot_id)",
    "ALTER TABLE snapshots ADD COLUMN is_prepared INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE snapshots ADD COLUMN needs_setup_again INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE errands ADD COLUMN leads INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE errands ADD COLUMN from_scratch INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE errands ADD COLUMN starts_over INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE errands ADD COLUMN shares_a_failure INTEGER NOT NULL DEFAULT 0",
)
