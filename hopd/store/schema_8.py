"""The eighth step of the schema: causes as columns, the trash, the ledger, and each task's history."""

_CAUSES = (
    "ALTER TABLE runs ADD COLUMN cut_short INTEGER NOT NULL DEFAULT 0",
    "UPDATE runs SET cut_short = 1 WHERE reason LIKE 'the run was cut short%'",
    "ALTER TABLE runs ADD COLUMN memory_shortage TEXT NOT NULL DEFAULT ''",
    """UPDATE runs SET memory_shortage =
        coalesce((SELECT value FROM json_each(notices) WHERE value LIKE 'out of memory%'), '')""",
    "ALTER TABLE boxes ADD COLUMN note_is_of_an_outage INTEGER NOT NULL DEFAULT 0",
    "UPDATE boxes SET note_is_of_an_outage = 1 WHERE note LIKE 'the model''s API is %'",
)

_TRASH = (
    "ALTER TABLE boxes ADD COLUMN trashed_at REAL",
    "ALTER TABLE boxes ADD COLUMN former_name TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE boxes ADD COLUMN boots_from_disk INTEGER NOT NULL DEFAULT 0",
    "DROP INDEX boxes_by_state",
    "CREATE INDEX boxes_by_state ON boxes (user_id, state, removing, trashed_at, created_at)",
    "CREATE INDEX boxes_in_the_trash ON boxes (trashed_at) WHERE trashed_at IS NOT NULL",
)

_LEDGER = (
    # The ledger refers to no other table, so that it outlives boxes and users.
    """CREATE TABLE spenders (
        box_id TEXT PRIMARY KEY,
        user_id INTEGER NOT NULL,
        user TEXT NOT NULL,
        box TEXT NOT NULL,
        workspace TEXT NOT NULL,
        parent_id TEXT,
        labels TEXT NOT NULL
    ) WITHOUT ROWID""",
    """CREATE TABLE charges (
        box_id TEXT NOT NULL,
        at REAL NOT NULL,
        model TEXT NOT NULL,
        input INTEGER NOT NULL,
        output INTEGER NOT NULL,
        cache_read INTEGER NOT NULL,
        cache_write INTEGER NOT NULL,
        cost_usd REAL
    )""",
    "CREATE INDEX charges_by_time ON charges (at)",
    """CREATE TABLE daily_charges (
        day INTEGER NOT NULL,
        box_id TEXT NOT NULL,
        model TEXT NOT NULL,
        is_priced INTEGER NOT NULL,
        input INTEGER NOT NULL,
        output INTEGER NOT NULL,
        cache_read INTEGER NOT NULL,
        cache_write INTEGER NOT NULL,
        cost_usd REAL NOT NULL,
        PRIMARY KEY (day, box_id, model, is_priced)
    ) WITHOUT ROWID""",
    """CREATE TRIGGER charge_adds_to_its_day AFTER INSERT ON charges BEGIN
        INSERT INTO daily_charges VALUES (
            CAST(new.at / 86400 AS INTEGER), new.box_id, new.model, new.cost_usd IS NOT NULL,
            new.input, new.output, new.cache_read, new.cache_write, coalesce(new.cost_usd, 0)
        ) ON CONFLICT DO UPDATE SET
            input = input + excluded.input, output = output + excluded.output,
            cache_read = cache_read + excluded.cache_read, cache_write = cache_write + excluded.cache_write,
            cost_usd = cost_usd + excluded.cost_usd;
    END""",
    """INSERT INTO spenders SELECT boxes.id, user_id, users.name, boxes.name, workspace, parent_id, labels
    FROM boxes JOIN users ON users.id = user_id WHERE boxes.id IN (SELECT box_id FROM usage)""",
    # Only each run's total was kept, so all of it is dated to the run's start.
    """INSERT INTO charges SELECT usage.box_id, coalesce(started_at, created_at), model,
        input, output, cache_read, cache_write, cost_usd
    FROM usage JOIN boxes ON boxes.id = usage.box_id LEFT JOIN runs ON runs.id = run_id""",
)

_HISTORY = (
    """CREATE TABLE tasks (
        box_id TEXT PRIMARY KEY REFERENCES boxes ON DELETE CASCADE,
        user_id INTEGER NOT NULL,
        key TEXT,
        batch_id TEXT,
        agent TEXT NOT NULL,
        keep INTEGER NOT NULL,
        branch TEXT NOT NULL,
        text TEXT NOT NULL,
        sealed_text BLOB,
        plan TEXT NOT NULL,
        sealed_plan BLOB
    )""",
    "CREATE INDEX tasks_by_key ON tasks (user_id, key) WHERE key IS NOT NULL",
    "CREATE INDEX tasks_by_batch ON tasks (batch_id) WHERE batch_id IS NOT NULL",
    """CREATE TABLE attempts (
        box_id TEXT NOT NULL REFERENCES tasks ON DELETE CASCADE,
        number INTEGER NOT NULL,
        kind TEXT NOT NULL,
        parent INTEGER,
        prompt TEXT NOT NULL,
        sealed_prompt BLOB,
        options TEXT NOT NULL,
        timeout REAL,
        check_command TEXT,
        sealed_check BLOB,
        retries_used INTEGER NOT NULL,
        notice TEXT NOT NULL,
        created_at REAL NOT NULL,
        outcome TEXT,
        reason TEXT NOT NULL,
        ended_at REAL,
        PRIMARY KEY (box_id, number)
    )""",
    """CREATE TABLE saves (
        box_id TEXT NOT NULL REFERENCES tasks ON DELETE CASCADE,
        attempt INTEGER NOT NULL,
        saved_at REAL,
        files TEXT,
        outputs TEXT NOT NULL,
        commits TEXT NOT NULL,
        repository TEXT,
        base_commit TEXT,
        head_commit TEXT,
        has_origin INTEGER,
        stragglers INTEGER NOT NULL,
        leftovers TEXT NOT NULL,
        PRIMARY KEY (box_id, attempt)
    )""",
    """CREATE TABLE errands (
        box_id TEXT PRIMARY KEY REFERENCES tasks ON DELETE CASCADE,
        user_id INTEGER NOT NULL,
        number INTEGER NOT NULL,
        attempt INTEGER NOT NULL,
        only_pushes INTEGER NOT NULL,
        phase TEXT NOT NULL,
        cancelled INTEGER NOT NULL,
        failure TEXT NOT NULL,
        resume_at REAL,
        makes_a_machine INTEGER NOT NULL,
        rebuilding INTEGER NOT NULL,
        restores INTEGER,
        notice TEXT NOT NULL,
        start_id TEXT,
        source_box TEXT,
        source_snapshot TEXT,
        visited TEXT NOT NULL,
        unsaved TEXT NOT NULL,
        pushed_commit TEXT,
        fetched_commit TEXT,
        outcome TEXT,
        reason TEXT NOT NULL,
        ended_at REAL
    )""",
    "CREATE INDEX errands_under_way ON errands (phase) WHERE phase != 'finished'",
    "CREATE INDEX errands_by_end ON errands (user_id, outcome, ended_at)",
    "CREATE INDEX errands_by_start ON errands (start_id) WHERE start_id IS NOT NULL",
    "ALTER TABLE runs ADD COLUMN attempt INTEGER",
    "ALTER TABLE snapshots ADD COLUMN task_id TEXT",
    "ALTER TABLE snapshots ADD COLUMN attempt INTEGER",
    "ALTER TABLE snapshots ADD COLUMN has_unsaved_work INTEGER NOT NULL DEFAULT 0",
    "CREATE TABLE pending_upgrades (name TEXT PRIMARY KEY)",
)

# A delegation counted its pushes among its attempts, and each of its runs had that count at the end of its key.
_COUNT_IN_A_KEY = "max(1, CAST(substr(runs.key, instr(runs.key, ' ') + 1) AS INTEGER))"
_LEFTOVERS = """iif(unsaved = '', '[]', json_array(json_object('text', unsaved, 'kind', CASE
    WHEN files IS NULL THEN 'everything'
    WHEN unsaved = 'it has new Git LFS files, which only a push can carry' THEN 'lfs' ELSE 'other' END)))"""

_HISTORY_FROM_DELEGATIONS = (
    """INSERT INTO tasks SELECT box_id, boxes.user_id, key, batch_id, agent, keep, 'hopd/' || name,
        task, iif(prompt = task, sealed_prompt, NULL), plan, sealed_plan
    FROM delegations JOIN boxes ON boxes.id = box_id""",
    # This table has each of the old counts that was an attempt, with the attempt's new number. A push that checked
    # changed work again was an attempt too.
    f"""CREATE TEMP TABLE counts AS SELECT box_id, count, max(is_by_hand) AND NOT max(has_a_run) AS is_by_hand,
        row_number() OVER (PARTITION BY box_id ORDER BY count) AS number
    FROM (
        SELECT box_id, {_COUNT_IN_A_KEY} AS count, role = 'check' AS is_by_hand, role = 'delegated' AS has_a_run
            FROM runs WHERE role IN ('delegated', 'check') AND box_id IN (SELECT box_id FROM delegations)
        UNION SELECT box_id, 1, 0, 0 FROM delegations
        UNION SELECT box_id, attempt, 0, 0 FROM delegations WHERE push_of IS NULL
        UNION SELECT box_id, checked_in, 1, 0 FROM delegations WHERE checked_in IS NOT NULL
    ) GROUP BY box_id, count""",
    "CREATE INDEX temp.counts_by_box ON counts (box_id, count)",
    f"""UPDATE runs SET attempt =
        (SELECT max(number) FROM counts WHERE counts.box_id = runs.box_id AND count <= {_COUNT_IN_A_KEY})
    WHERE role NOT IN ('own', 'turn')""",
    # Only the latest attempt's prompt and outcome were kept. Those of an earlier one are taken from its runs.
    """INSERT INTO attempts SELECT it.box_id, it.number,
        CASE WHEN it.number = 1 THEN 'first' WHEN is_by_hand THEN 'by-hand'
            WHEN is_latest AND retries_used THEN 'fix' ELSE 'follow-up' END,
        nullif(it.number - 1, 0),
        CASE WHEN is_by_hand THEN '' WHEN is_latest THEN prompt ELSE coalesce(run.task, delegations.task) END,
        iif(is_latest AND NOT is_by_hand, sealed_prompt, NULL),
        delegations.options, timeout, check_command, sealed_check, iif(is_latest, retries_used, 0), notice,
        coalesce(run.started_at, checked.started_at, boxes.created_at),
        CASE WHEN is_latest AND (phase = 'finished' OR push_of IS NULL OR is_by_hand) THEN delegations.outcome
            WHEN checked.outcome != 'done' THEN 'failed' ELSE coalesce(run.outcome, checked.outcome, 'failed') END,
        iif(is_latest, delegations.reason, coalesce(checked.reason, run.reason, '')),
        iif(is_latest, delegations.ended_at, coalesce(checked.ended_at, run.ended_at))
    FROM (SELECT *, number = max(number) OVER (PARTITION BY box_id) AS is_latest FROM counts) AS it
    JOIN delegations USING (box_id) JOIN boxes ON boxes.id = it.box_id
    LEFT JOIN runs AS run ON run.id = (SELECT id FROM runs
        WHERE box_id = it.box_id AND attempt = it.number AND role = 'delegated' ORDER BY number DESC)
    LEFT JOIN runs AS checked ON checked.id = (SELECT id FROM runs
        WHERE box_id = it.box_id AND attempt = it.number AND role = 'check' ORDER BY number DESC)""",
    # A delegation had only one save. It is given to the latest attempt that has got past its saving phase.
    f"""INSERT INTO saves SELECT box_id,
        (SELECT coalesce(max(number), 1) FROM counts WHERE counts.box_id = delegations.box_id
            AND (count < delegations.attempt OR phase NOT IN ('queued', 'preparing', 'reopening', 'running', 'saving'))
            AND (is_by_hand OR EXISTS (SELECT 1 FROM runs
                WHERE runs.box_id = counts.box_id AND runs.attempt = counts.number AND role = 'delegated'))),
        saved_at, files, '[]', commits, repository, base_commit, head_commit, has_origin, stragglers, {_LEFTOVERS}
    FROM delegations WHERE (files IS NOT NULL OR unsaved != '') AND NOT (attempt = 1 AND phase = 'saving')""",
    # A half-built machine that was kept is kept still, since someone may have written in it. It has no work to save.
    f"""INSERT INTO errands SELECT box_id, user_id, attempt,
        (SELECT max(number) FROM counts WHERE counts.box_id = delegations.box_id),
        push_of IS NOT NULL, phase, cancelled, failure, resume_at, attempt = 1 OR rebuilding,
        rebuilding AND phase != 'finished' AND visited = '',
        iif(rebuilding, (SELECT attempt FROM saves WHERE saves.box_id = delegations.box_id), NULL),
        '', iif(phase = 'queued', snapshot_id, NULL),
        json_extract(plan, '$.source_box'), json_extract(plan, '$.source_snapshot'),
        visited, {_LEFTOVERS}, pushed_commit, fetched_commit, outcome, reason, ended_at
    FROM delegations ORDER BY rowid""",
    "INSERT INTO pending_upgrades SELECT 'saves' WHERE EXISTS (SELECT 1 FROM delegations)",
    "INSERT INTO pending_upgrades SELECT 'typed text' WHERE EXISTS (SELECT 1 FROM boxes)",
    "DROP TABLE temp.counts",
    "DROP TABLE delegations",
)

STEP = (*_CAUSES, *_TRASH, *_LEDGER, *_HISTORY, *_HISTORY_FROM_DELEGATIONS)
