"""The database's schema, as the steps that lead to it. Its version is the number of steps taken.

A released step is never edited. A change is a new step at the end.
"""

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE users (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            name TEXT NOT NULL,
            admin INTEGER NOT NULL,
            created_at REAL NOT NULL,
            removed_at REAL
        )""",
        "INSERT INTO users VALUES (0, '', 0, 0, 0)",  # Holds the boxes that belong to nobody, and cannot log in.
        "CREATE UNIQUE INDEX users_by_name ON users (name) WHERE removed_at IS NULL",
        """CREATE TABLE keys (
            fingerprint TEXT PRIMARY KEY,
            user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
            public_key TEXT NOT NULL,
            created_at REAL NOT NULL
        )""",
        """CREATE TABLE secrets (
            user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
            workspace TEXT NOT NULL,
            name TEXT NOT NULL,
            sealed BLOB NOT NULL,
            in_box INTEGER NOT NULL,
            hosts TEXT NOT NULL,
            updated_at REAL NOT NULL,
            PRIMARY KEY (user_id, workspace, name)
        )""",
        """CREATE TABLE boxes (
            id TEXT PRIMARY KEY,
            user_id INTEGER NOT NULL REFERENCES users,
            name TEXT NOT NULL,
            workspace TEXT NOT NULL,
            image TEXT NOT NULL,
            build TEXT NOT NULL,
            size TEXT NOT NULL,
            driver TEXT NOT NULL,
            egress TEXT NOT NULL,
            state TEXT NOT NULL,
            status TEXT NOT NULL,
            message TEXT NOT NULL,
            created_at REAL NOT NULL,
            off_reason TEXT NOT NULL,
            labels TEXT NOT NULL,
            env TEXT NOT NULL,
            always_on INTEGER NOT NULL,
            suspend_at REAL,
            delete_at REAL,
            wake INTEGER NOT NULL,
            ready INTEGER NOT NULL,
            removing INTEGER NOT NULL,
            UNIQUE (user_id, name)
        )""",
        "CREATE INDEX boxes_to_suspend ON boxes (suspend_at) WHERE suspend_at IS NOT NULL",
        "CREATE INDEX boxes_to_delete ON boxes (delete_at) WHERE delete_at IS NOT NULL",
        "CREATE INDEX boxes_to_wake ON boxes (id) WHERE wake",
        """CREATE TABLE snapshots (
            id TEXT PRIMARY KEY,
            user_id INTEGER NOT NULL REFERENCES users,
            name TEXT NOT NULL,
            box TEXT NOT NULL,
            workspace TEXT NOT NULL,
            image TEXT NOT NULL,
            build TEXT NOT NULL,
            size TEXT NOT NULL,
            driver TEXT NOT NULL,
            egress TEXT NOT NULL,
            env TEXT NOT NULL,
            created_at REAL NOT NULL,
            ready INTEGER NOT NULL,
            UNIQUE (user_id, name)
        )""",
        """CREATE TABLE runs (
            id TEXT PRIMARY KEY,
            box_id TEXT NOT NULL REFERENCES boxes ON DELETE CASCADE,
            number INTEGER NOT NULL,
            key TEXT NOT NULL,
            agent TEXT NOT NULL,
            out TEXT,
            started_at REAL NOT NULL,
            launched INTEGER NOT NULL,
            stopping INTEGER NOT NULL,
            reported_ok INTEGER,
            outcome TEXT,
            reason TEXT NOT NULL,
            exit_code INTEGER,
            cost_usd REAL,
            ended_at REAL,
            task TEXT NOT NULL,
            result TEXT,
            UNIQUE (box_id, number)
        )""",
        "CREATE INDEX runs_under_way ON runs (box_id) WHERE outcome IS NULL",
        """CREATE TABLE asks (
            id TEXT PRIMARY KEY,
            box_id TEXT NOT NULL REFERENCES boxes ON DELETE CASCADE,
            run_id TEXT,
            host TEXT,
            kind TEXT NOT NULL,
            question TEXT NOT NULL,
            options TEXT NOT NULL,
            state TEXT NOT NULL,
            answer TEXT,
            created_at REAL NOT NULL,
            expires_at REAL,
            closed_at REAL
        )""",
        "CREATE INDEX asks_by_box ON asks (box_id, state)",
        "CREATE INDEX asks_open ON asks (created_at) WHERE state = 'open'",
        """CREATE TABLE contacts (
            box_id TEXT NOT NULL REFERENCES boxes ON DELETE CASCADE,
            host TEXT NOT NULL,
            port INTEGER NOT NULL,
            outcome TEXT NOT NULL,
            reason TEXT NOT NULL,
            last_at REAL NOT NULL,
            PRIMARY KEY (box_id, host, port, outcome)
        )""",
    ),
)
