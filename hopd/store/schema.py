"""The database's schema, as the steps that lead to it. Its version is the number of steps taken.

A released step is never edited. A change is a new step at the end.
"""

from hopd.store import schema_8, schema_9, schema_10

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE users (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            name TEXT NOT NULL,
            admin INTEGER NOT NULL,
            created_at REAL NOT NULL,
            removed_at REAL
        )""",
        # User 0 holds the boxes that belong to nobody, and cannot log in.
        "INSERT INTO users VALUES (0, '', 0, 0, 0)",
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
        # A token that was issued before this step is tied to its user's key, if the user has exactly one.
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
    (
        "ALTER TABLE boxes RENAME COLUMN status TO reported_status",
        "ALTER TABLE boxes RENAME COLUMN message TO reported_message",
        "ALTER TABLE boxes ADD COLUMN reported_at REAL NOT NULL DEFAULT 0",
        "ALTER TABLE boxes ADD COLUMN note TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE boxes ADD COLUMN noted_at REAL NOT NULL DEFAULT 0",
        "ALTER TABLE runs ADD COLUMN paused_at REAL",
        "ALTER TABLE runs ADD COLUMN sealed_result BLOB",
        "ALTER TABLE runs ADD COLUMN last_message TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE asks ADD COLUMN sealed_options BLOB",
        "ALTER TABLE asks ADD COLUMN sealed_answer BLOB",
        "ALTER TABLE asks ADD COLUMN blocking INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE spans ADD COLUMN sealed_text BLOB",
        "ALTER TABLE delegations ADD COLUMN sealed_prompt BLOB",
        "ALTER TABLE delegations ADD COLUMN sealed_check BLOB",
        "ALTER TABLE delegations ADD COLUMN failure TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE delegations ADD COLUMN visited TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE delegations ADD COLUMN outcome TEXT",
        "ALTER TABLE delegations ADD COLUMN reason TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE delegations ADD COLUMN ended_at REAL",
        "CREATE INDEX spans_pending ON spans (session_id) WHERE pending",
        # Only the old daemon knew whether anyone had been in these boxes, so they are kept.
        "UPDATE delegations SET visited = 'after' WHERE phase IN ('checking', 'closing')",
        # A finished delegation ended as its last run or check did. The box's status is nearer the truth, if it is a
        # failure and no other run has followed: it also covers a task that never got a run, or a check that did not.
        """UPDATE delegations SET outcome = iif(it.is_the_tasks, it.status, it.outcome), ended_at = it.ended_at,
            reason = iif(it.is_the_tasks OR it.status = it.outcome, it.message, it.reason)
        FROM (
            SELECT boxes.id, reported_status AS status, reported_message AS message, coalesce(reason, '') AS reason,
                coalesce(ended_at, created_at) AS ended_at,
                coalesce(iif(role = 'check' AND outcome != 'done', 'failed', outcome), 'failed') AS outcome,
                reported_status IN ('failed', 'cancelled', 'timed-out', 'rate-limited') AND NOT EXISTS
                    (SELECT 1 FROM runs AS later WHERE box_id = boxes.id AND number > coalesce(runs.number, 0))
                    AS is_the_tasks
            FROM boxes LEFT JOIN runs ON runs.id = (
                SELECT id FROM runs WHERE box_id = boxes.id AND role IN ('delegated', 'check') ORDER BY number DESC
            )
        ) AS it WHERE it.id = box_id AND phase = 'finished'""",
        # If a box's status does not follow from its runs and its delegation, it is kept as the box's own report.
        """UPDATE boxes SET reported_at = (julianday('now') - 2440587.5) * 86400
        WHERE state != 'queued' AND (reported_status, reported_message) NOT IN (
            SELECT outcome, reason FROM delegations WHERE box_id = boxes.id AND outcome IS NOT NULL
            UNION ALL SELECT * FROM (
                SELECT coalesce(outcome, 'working'), iif(outcome IS NULL, '', reason) FROM runs
                WHERE box_id = boxes.id ORDER BY number DESC LIMIT 1
            )
            UNION ALL SELECT 'needs-you', reported_message FROM runs
                WHERE box_id = boxes.id AND role = 'turn' AND reported_message != '' AND instr(result, reported_message)
        ) AND (reported_status = 'needs-you' OR id NOT IN (SELECT box_id FROM delegations WHERE phase != 'finished'))
        """,
    ),
    (
        "ALTER TABLE runs ADD COLUMN background TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE runs ADD COLUMN denials TEXT NOT NULL DEFAULT '[]'",
        "ALTER TABLE runs ADD COLUMN notices TEXT NOT NULL DEFAULT '[]'",
        """CREATE TABLE homes (
            user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
            workspace TEXT NOT NULL,
            files TEXT NOT NULL,
            size INTEGER NOT NULL,
            updated_at REAL NOT NULL,
            PRIMARY KEY (user_id, workspace)
        )""",
        """CREATE TABLE home_contents (
            user_id INTEGER NOT NULL,
            workspace TEXT NOT NULL,
            sealed BLOB NOT NULL,
            PRIMARY KEY (user_id, workspace),
            FOREIGN KEY (user_id, workspace) REFERENCES homes ON DELETE CASCADE
        )""",
        # A home is useless without its files, so it is deleted with them, as by `hopd rotate-key --lost`.
        """CREATE TRIGGER home_goes_with_its_contents AFTER DELETE ON home_contents BEGIN
            DELETE FROM homes WHERE user_id = old.user_id AND workspace = old.workspace;
        END""",
    ),
    (
        "ALTER TABLE secrets ADD COLUMN git_only INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE runs ADD COLUMN stalled TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE asks ADD COLUMN unanswered_at REAL",
        "ALTER TABLE asks ADD COLUMN fallback TEXT",
        "ALTER TABLE delegations ADD COLUMN plan TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE delegations ADD COLUMN sealed_plan BLOB",
        "ALTER TABLE delegations ADD COLUMN batch_id TEXT",
        "ALTER TABLE delegations ADD COLUMN retries_used INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE delegations ADD COLUMN resume_at REAL",
        "ALTER TABLE delegations ADD COLUMN rebuilding INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE delegations ADD COLUMN stragglers INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE delegations ADD COLUMN notice TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE delegations ADD COLUMN repository TEXT",
        "ALTER TABLE delegations ADD COLUMN base_commit TEXT",
        "ALTER TABLE delegations ADD COLUMN head_commit TEXT",
        "ALTER TABLE delegations ADD COLUMN pushed_commit TEXT",
        "CREATE INDEX delegations_by_batch ON delegations (batch_id) WHERE batch_id IS NOT NULL",
        # An older daemon did not note who came into a box during its run, or into one that it had kept.
        """UPDATE delegations SET visited = 'during'
        WHERE visited = '' AND box_id IN (SELECT id FROM boxes WHERE state NOT IN ('queued', 'archived'))""",
        """CREATE TABLE batches (
            id TEXT PRIMARY KEY,
            user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
            parallel INTEGER,
            max_cost REAL,
            spent REAL NOT NULL,
            stopped INTEGER NOT NULL
        )""",
        """CREATE TABLE schedules (
            user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
            name TEXT NOT NULL,
            timing TEXT NOT NULL,
            sealed BLOB NOT NULL,
            tasks INTEGER NOT NULL,
            next_at REAL NOT NULL,
            last_at REAL,
            failure TEXT NOT NULL,
            PRIMARY KEY (user_id, name)
        )""",
    ),
    (
        "ALTER TABLE secrets ADD COLUMN query TEXT",
        """CREATE TABLE images (
            id TEXT PRIMARY KEY,
            user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
            name TEXT NOT NULL,
            shared INTEGER NOT NULL,
            workspace TEXT,
            agent TEXT NOT NULL,
            origin TEXT NOT NULL,
            size INTEGER NOT NULL,
            created_at REAL NOT NULL
        )""",
    ),
    (
        "ALTER TABLE tokens ADD COLUMN workspace TEXT",
        "ALTER TABLE tokens ADD COLUMN labels TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE tokens ADD COLUMN read_only INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE tokens ADD COLUMN expires_at REAL",
        "ALTER TABLE snapshots ADD COLUMN labels TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE boxes ADD COLUMN spawn INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE boxes ADD COLUMN parent_id TEXT REFERENCES boxes ON DELETE SET NULL",
        "ALTER TABLE boxes ADD COLUMN children_spent REAL NOT NULL DEFAULT 0",
        "CREATE INDEX boxes_by_parent ON boxes (parent_id) WHERE parent_id IS NOT NULL",
        "ALTER TABLE boxes ADD COLUMN sandbox TEXT",
        "CREATE INDEX sandboxes_by_name ON boxes (name) WHERE sandbox IS NOT NULL",
        """CREATE TABLE sandbox_grants (
            box_id TEXT NOT NULL REFERENCES boxes ON DELETE CASCADE,
            token TEXT NOT NULL REFERENCES tokens ON DELETE CASCADE,
            PRIMARY KEY (box_id, token)
        )""",
        "ALTER TABLE asks ADD COLUMN default_answer TEXT",
        "ALTER TABLE spans ADD COLUMN dropped INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE delegations ADD COLUMN push_of INTEGER",
        "ALTER TABLE delegations ADD COLUMN checked_in INTEGER",
        "ALTER TABLE delegations ADD COLUMN commits TEXT NOT NULL DEFAULT '[]'",
        "ALTER TABLE delegations ADD COLUMN fetched_commit TEXT",
        "ALTER TABLE delegations ADD COLUMN has_origin INTEGER",
        "ALTER TABLE delegations ADD COLUMN saved_at REAL",
        "CREATE INDEX delegations_by_end ON delegations (user_id, outcome, ended_at)",
        "CREATE INDEX boxes_by_state ON boxes (user_id, state, removing, created_at)",
        "ALTER TABLE surfaces ADD COLUMN version INTEGER NOT NULL DEFAULT 1",
        "ALTER TABLE surface_events ADD COLUMN at REAL",
        "ALTER TABLE surface_events ADD COLUMN version INTEGER",
        "ALTER TABLE webhooks ADD COLUMN format TEXT",
        "ALTER TABLE webhooks ADD COLUMN digest TEXT",
        "ALTER TABLE webhooks ADD COLUMN digest_at REAL",
        "ALTER TABLE webhooks ADD COLUMN digest_since REAL NOT NULL DEFAULT 0",
    ),
    schema_8.STEP,
    schema_9.STEP,
    schema_10.STEP,
)
