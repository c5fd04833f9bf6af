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
            max_cost REAL,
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
            role TEXT NOT NULL,
            session_id TEXT,
            options TEXT NOT NULL,
            deadline REAL,
            conversation TEXT,
            resets_at REAL,
            rate_limited INTEGER NOT NULL,
            launched INTEGER NOT NULL,
            stopping INTEGER NOT NULL,
            reported_ok INTEGER,
            outcome TEXT,
            reason TEXT NOT NULL,
            exit_code INTEGER,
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
        """CREATE TABLE usage (
            box_id TEXT NOT NULL REFERENCES boxes ON DELETE CASCADE,
            run_id TEXT NOT NULL,
            model TEXT NOT NULL,
            input INTEGER NOT NULL,
            output INTEGER NOT NULL,
            cache_read INTEGER NOT NULL,
            cache_write INTEGER NOT NULL,
            cost_usd REAL,
            PRIMARY KEY (box_id, run_id, model)
        )""",
        """CREATE TABLE delegations (
            box_id TEXT PRIMARY KEY REFERENCES boxes ON DELETE CASCADE,
            user_id INTEGER NOT NULL,
            key TEXT,
            phase TEXT NOT NULL,
            attempt INTEGER NOT NULL,
            agent TEXT NOT NULL,
            keep INTEGER NOT NULL,
            cancelled INTEGER NOT NULL,
            snapshot_id TEXT,
            options TEXT NOT NULL,
            timeout REAL,
            check_command TEXT,
            unsaved TEXT NOT NULL,
            files TEXT,
            task TEXT NOT NULL,
            prompt TEXT NOT NULL,
            UNIQUE (user_id, key)
        )""",
        "CREATE INDEX delegations_under_way ON delegations (phase) WHERE phase != 'finished'",
        """CREATE TABLE sessions (
            id TEXT PRIMARY KEY,
            box_id TEXT NOT NULL REFERENCES boxes ON DELETE CASCADE,
            key TEXT NOT NULL,
            state TEXT NOT NULL,
            paused INTEGER NOT NULL,
            reason TEXT NOT NULL,
            options TEXT NOT NULL,
            created_at REAL NOT NULL
        )""",
        "CREATE UNIQUE INDEX sessions_active ON sessions (box_id) WHERE state = 'active'",
        """CREATE TABLE spans (
            session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
            seq INTEGER NOT NULL,
            kind TEXT NOT NULL,
            pending INTEGER NOT NULL,
            run_number INTEGER,
            first_line INTEGER NOT NULL,
            text TEXT NOT NULL
        )""",
        "CREATE INDEX spans_in_order ON spans (session_id, seq)",
        """CREATE TABLE tokens (
            digest TEXT PRIMARY KEY,
            user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
            name TEXT NOT NULL,
            box_id TEXT REFERENCES boxes ON DELETE CASCADE,
            created_at REAL NOT NULL,
            UNIQUE (user_id, name)
        )""",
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
    (
        "ALTER TABLE boxes ADD COLUMN node TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE tokens ADD COLUMN fingerprint TEXT REFERENCES keys ON DELETE CASCADE",
        # A token that was issued before this step goes with its user's key, if there is no doubt which that is.
        """UPDATE tokens SET fingerprint =
            (SELECT iif(count(*) = 1, max(fingerprint), NULL) FROM keys WHERE keys.user_id = tokens.user_id)""",
        "ALTER TABLE users ADD COLUMN quota TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE users ADD COLUMN purging INTEGER NOT NULL DEFAULT 0",
        """CREATE TABLE audit (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            at REAL NOT NULL,
            user TEXT NOT NULL,
            key TEXT,
            door TEXT NOT NULL,
            action TEXT NOT NULL,
            subject TEXT NOT NULL,
            outcome TEXT NOT NULL
        )""",
        "CREATE INDEX audit_by_user ON audit (user, id)",
        """CREATE TABLE logins (
            digest TEXT PRIMARY KEY,
            fingerprint TEXT NOT NULL REFERENCES keys ON DELETE CASCADE,
            kind TEXT NOT NULL,
            expires_at REAL NOT NULL
        )""",
        """CREATE TABLE surfaces (
            id TEXT PRIMARY KEY,
            user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
            box_id TEXT REFERENCES boxes ON DELETE CASCADE,
            name TEXT NOT NULL,
            kind TEXT NOT NULL,
            caption TEXT NOT NULL,
            updated_at REAL NOT NULL
        )""",
        "CREATE INDEX surfaces_by_box ON surfaces (box_id)",
        "CREATE INDEX surfaces_by_user ON surfaces (user_id, updated_at)",
        """CREATE TABLE surface_contents (
            surface_id TEXT PRIMARY KEY REFERENCES surfaces ON DELETE CASCADE,
            content BLOB NOT NULL
        )""",
        """CREATE TABLE surface_events (
            surface_id TEXT NOT NULL REFERENCES surfaces ON DELETE CASCADE,
            seq INTEGER NOT NULL,
            data TEXT NOT NULL,
            PRIMARY KEY (surface_id, seq)
        )""",
        """CREATE TABLE ports (
            label TEXT PRIMARY KEY,
            box_id TEXT NOT NULL REFERENCES boxes ON DELETE CASCADE,
            port INTEGER NOT NULL,
            UNIQUE (box_id, port)
        )""",
        """CREATE TABLE webhooks (
            user_id INTEGER PRIMARY KEY REFERENCES users ON DELETE CASCADE,
            sealed BLOB NOT NULL,
            failure TEXT NOT NULL
        )""",
        """CREATE TABLE notices (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            user_id INTEGER NOT NULL REFERENCES webhooks ON DELETE CASCADE,
            box_id TEXT NOT NULL,
            ask_id TEXT,
            title TEXT NOT NULL,
            urgent INTEGER NOT NULL,
            text TEXT NOT NULL,
            created_at REAL NOT NULL
        )""",
        "ALTER TABLE boxes ADD COLUMN node_lost INTEGER NOT NULL DEFAULT 0",
    ),
)
