"""The tenth step of the schema: idempotency keys, projects, caps, forges, endpoints, steering and more."""

_OVERLAPPING_SCHEDULES = (
    "ALTER TABLE schedules ADD COLUMN overlap INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE schedules ADD COLUMN skips TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE tasks ADD COLUMN schedule TEXT",
    "ALTER TABLE tasks ADD COLUMN key_in_schedule TEXT",
    "CREATE INDEX tasks_by_schedule ON tasks (user_id, schedule, key_in_schedule) WHERE schedule IS NOT NULL",
)

_SPENDING_CAPS = (
    "ALTER TABLE tokens ADD COLUMN made_by TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE boxes ADD COLUMN tokens TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE schedules ADD COLUMN tokens TEXT NOT NULL DEFAULT '[]'",
    """CREATE TABLE caps (
        id TEXT PRIMARY KEY,
        user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        per TEXT NOT NULL,
        set_by_admin INTEGER NOT NULL,
        dollars REAL NOT NULL,
        raised_to REAL,
        raised_on INTEGER,
        unpriced_allowed_on INTEGER,
        UNIQUE (user_id, kind, name, per, set_by_admin)
    )""",
    """CREATE TABLE cap_questions (
        cap_id TEXT NOT NULL REFERENCES caps ON DELETE CASCADE,
        is_about_price INTEGER NOT NULL,
        first_day INTEGER NOT NULL,
        limit_usd REAL NOT NULL,
        ask_id TEXT NOT NULL UNIQUE,
        text TEXT NOT NULL,
        offer REAL,
        asked_at REAL NOT NULL,
        is_answered INTEGER NOT NULL,
        PRIMARY KEY (cap_id, is_about_price)
    )""",
    """CREATE TABLE holds (
        id TEXT PRIMARY KEY,
        box_id TEXT NOT NULL REFERENCES boxes ON DELETE CASCADE,
        cap_id TEXT NOT NULL,
        unpriced_model TEXT,
        is_about_price INTEGER NOT NULL,
        reason TEXT NOT NULL,
        began_at REAL NOT NULL,
        ended_at REAL,
        stopped INTEGER NOT NULL
    )""",
    "CREATE INDEX holds_by_box ON holds (box_id)",
    "CREATE INDEX holds_open ON holds (began_at) WHERE ended_at IS NULL",
    """CREATE TABLE daily_totals (
        user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        day INTEGER NOT NULL,
        cost_usd REAL NOT NULL,
        PRIMARY KEY (user_id, kind, name, day)
    ) WITHOUT ROWID""",
    """INSERT INTO daily_totals SELECT user_id, 'user', '', day, total(cost_usd)
    FROM daily_charges JOIN spenders USING (box_id) WHERE user_id IN (SELECT id FROM users) GROUP BY user_id, day""",
    """INSERT INTO daily_totals SELECT user_id, 'project', json_extract(labels, '$.project') AS project, day,
        total(cost_usd)
    FROM daily_charges JOIN spenders USING (box_id) WHERE user_id IN (SELECT id FROM users) AND project IS NOT NULL
    GROUP BY user_id, project, day""",
)

_PROJECTS = (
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

_FORGES = (
    """CREATE TABLE forges (
        user_id INTEGER NOT NULL,
        workspace TEXT NOT NULL,
        host TEXT NOT NULL,
        kind TEXT NOT NULL,
        api TEXT NOT NULL,
        secret_name TEXT NOT NULL,
        account TEXT,
        last_failure TEXT,
        PRIMARY KEY (user_id, workspace, host),
        FOREIGN KEY (user_id, workspace, secret_name) REFERENCES secrets ON DELETE CASCADE
    )""",
)

_PULL_REQUESTS = (
    """CREATE TABLE pulls (
        id TEXT PRIMARY KEY,
        user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
        workspace TEXT NOT NULL,
        git_url TEXT NOT NULL,
        host TEXT NOT NULL,
        repository TEXT NOT NULL,
        number INTEGER NOT NULL,
        url TEXT NOT NULL,
        branch TEXT NOT NULL,
        base TEXT NOT NULL,
        state TEXT NOT NULL,
        box_id TEXT REFERENCES boxes ON DELETE SET NULL,
        schedule TEXT,
        key_in_schedule TEXT,
        is_followed INTEGER NOT NULL,
        since REAL NOT NULL,
        read_up_to REAL NOT NULL,
        handled TEXT NOT NULL,
        news TEXT NOT NULL,
        notices TEXT NOT NULL,
        why_news_waits TEXT NOT NULL,
        rounds INTEGER NOT NULL,
        extra_rounds INTEGER NOT NULL,
        ask_id TEXT,
        round_attempt INTEGER,
        reply_attempt INTEGER,
        commit_before_round TEXT,
        conflicting_commit TEXT,
        failed_jobs TEXT NOT NULL,
        UNIQUE (user_id, host, repository, number)
    )""",
    "CREATE INDEX pulls_by_box ON pulls (box_id)",
    "CREATE INDEX pulls_open ON pulls (user_id) WHERE state = 'open'",
    "CREATE INDEX pulls_due ON pulls (user_id) WHERE news != '[]' OR reply_attempt",
    """CREATE TABLE labelled_issues (
        user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
        host TEXT NOT NULL,
        repository TEXT NOT NULL,
        number INTEGER NOT NULL,
        project TEXT NOT NULL,
        updated_at REAL NOT NULL,
        labelled_at REAL,
        box_id TEXT,
        notice TEXT NOT NULL,
        PRIMARY KEY (user_id, host, repository, number)
    )""",
    "ALTER TABLE projects ADD COLUMN issue_label TEXT",
    "ALTER TABLE projects ADD COLUMN tokens TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE tasks ADD COLUMN after_box TEXT",
    "ALTER TABLE saves ADD COLUMN pushed_by_the_run TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE errands ADD COLUMN remote_branch TEXT",
    "ALTER TABLE errands ADD COLUMN their_commit TEXT",
    "ALTER TABLE errands ADD COLUMN is_behind INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE errands ADD COLUMN pull_id TEXT",
    "ALTER TABLE errands ADD COLUMN is_proposed INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE errands ADD COLUMN combination TEXT",
    "CREATE INDEX errands_by_pull ON errands (pull_id) WHERE pull_id IS NOT NULL",
)

_ENDPOINTS_AND_REVIEWS = (
    """CREATE TABLE endpoints (
        user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
        workspace TEXT NOT NULL,
        name TEXT NOT NULL,
        url TEXT NOT NULL,
        api TEXT NOT NULL,
        auth TEXT NOT NULL,
        has_key INTEGER NOT NULL,
        model TEXT,
        small_model TEXT,
        context INTEGER,
        is_free INTEGER NOT NULL,
        is_default INTEGER NOT NULL,
        is_shared INTEGER NOT NULL,
        PRIMARY KEY (user_id, workspace, name)
    )""",
    "ALTER TABLE attempts ADD COLUMN review TEXT",
    "ALTER TABLE errands ADD COLUMN reviewer TEXT",
    "ALTER TABLE errands ADD COLUMN needs_changes INTEGER NOT NULL DEFAULT 0",
)

_STEERING = (
    """CREATE TABLE messages (
        id TEXT PRIMARY KEY,
        box_id TEXT NOT NULL REFERENCES boxes ON DELETE CASCADE,
        text TEXT NOT NULL,
        sealed_text BLOB,
        interrupts INTEGER NOT NULL,
        attachment TEXT,
        size INTEGER NOT NULL,
        media_type TEXT,
        is_part_of_the_task INTEGER NOT NULL,
        state TEXT NOT NULL,
        run_id TEXT
    )""",
    "CREATE INDEX messages_by_box ON messages (box_id)",
    "CREATE INDEX messages_waiting ON messages (box_id) WHERE state = 'waiting'",
    "ALTER TABLE attempts ADD COLUMN is_planning INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE attempts ADD COLUMN seed TEXT",
    "ALTER TABLE sessions ADD COLUMN moved_conversation TEXT",
)

_WATCHING = (
    "ALTER TABLE schedules ADD COLUMN is_paused INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE runs ADD COLUMN failure_lines TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE attempts ADD COLUMN comments TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE surfaces ADD COLUMN problems TEXT NOT NULL DEFAULT '[]'",
    "CREATE INDEX errands_by_source ON errands (source_box) WHERE source_box IS NOT NULL",
    "CREATE INDEX tasks_by_after ON tasks (after_box) WHERE after_box IS NOT NULL",
    "CREATE INDEX boxes_in_a_users_trash ON boxes (user_id, trashed_at) WHERE trashed_at IS NOT NULL",
)

STEP = (
    *_OVERLAPPING_SCHEDULES,
    *_FORGES,
    "ALTER TABLE runs ADD COLUMN is_plain_exit INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE runs ADD COLUMN lost_connections INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE tasks ADD COLUMN idempotency_key TEXT",
    "ALTER TABLE tasks ADD COLUMN request_digest TEXT",
    "CREATE INDEX tasks_by_idempotency_key ON tasks (user_id, idempotency_key) WHERE idempotency_key IS NOT NULL",
    *_PROJECTS,
    *_SPENDING_CAPS,
    *_PULL_REQUESTS,
    *_ENDPOINTS_AND_REVIEWS,
    *_STEERING,
    *_WATCHING,
)
