"""The ninth step of the schema: clean machines, what a result is worth, and secrets that have been replaced."""

_SECRETS = (
    """CREATE TABLE retired_secrets (
        user_id INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
        workspace TEXT NOT NULL,
        name TEXT NOT NULL,
        sealed BLOB NOT NULL,
        in_box INTEGER NOT NULL
    )""",
    """UPDATE secrets SET in_box = 0 WHERE name IN (
        'ANTHROPIC_AUTH_TOKEN', 'ANTHROPIC_AWS_API_KEY', 'ANTHROPIC_CUSTOM_HEADERS', 'ANTHROPIC_FOUNDRY_API_KEY',
        'ANTHROPIC_FOUNDRY_AUTH_TOKEN', 'ANTHROPIC_IDENTITY_TOKEN', 'AWS_BEARER_TOKEN_BEDROCK',
        'CLAUDE_CODE_OAUTH_REFRESH_TOKEN', 'CLAUDE_CODE_SESSION_ACCESS_TOKEN',
        'CODEX_API_KEY', 'CODEX_ACCESS_TOKEN', 'OPENAI_IDENTITY_TOKEN'
    )""",
)

_CLEAN_MACHINES = (
    "ALTER TABLE boxes ADD COLUMN serves TEXT",
    "ALTER TABLE boxes ADD COLUMN purpose TEXT",
    "ALTER TABLE boxes ADD COLUMN errand INTEGER",
    "CREATE INDEX clean_machines ON boxes (serves) WHERE serves IS NOT NULL",
    "DROP INDEX boxes_by_state",
    "CREATE INDEX boxes_by_state ON boxes (user_id, state, removing, trashed_at, serves, created_at)",
    "ALTER TABLE runs ADD COLUMN machine_id TEXT",
    "ALTER TABLE errands ADD COLUMN prepared_id TEXT",
    "ALTER TABLE errands ADD COLUMN setup_runs_once INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE errands ADD COLUMN no_verify INTEGER NOT NULL DEFAULT 0",
    "CREATE INDEX errands_by_prepared_start ON errands (prepared_id) WHERE prepared_id IS NOT NULL",
    # An unfinished task in a fork no longer has the start that a clean machine would be made from, so it checks in
    # place.
    """UPDATE tasks SET plan = json_set(plan, '$.check_in_place', json('true')) WHERE box_id IN (
        SELECT box_id FROM errands
        WHERE phase != 'finished' AND start_id IS NULL AND coalesce(source_box, source_snapshot) IS NOT NULL
    )""",
)

_RESULTS = (
    "ALTER TABLE asks ADD COLUMN is_closing INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE attempts ADD COLUMN base_key TEXT",
    "ALTER TABLE attempts ADD COLUMN base_fails INTEGER",
    "CREATE INDEX attempts_by_base ON attempts (base_key) WHERE base_key IS NOT NULL",
    "ALTER TABLE saves ADD COLUMN file_count INTEGER NOT NULL DEFAULT 0",
    """UPDATE saves SET file_count =
        (SELECT count(*) FROM json_each(files) WHERE json_extract(value, '$.change') != 'ignored')""",
    "ALTER TABLE saves ADD COLUMN check_files TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE saves ADD COLUMN left_out TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE saves ADD COLUMN other_repositories TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE saves ADD COLUMN may_have_a_hook INTEGER NOT NULL DEFAULT 1",
    "ALTER TABLE errands ADD COLUMN changed_nothing INTEGER NOT NULL DEFAULT 0",
    """UPDATE errands SET changed_nothing = 1 WHERE outcome = 'done' AND EXISTS (
        SELECT 1 FROM saves JOIN tasks USING (box_id) WHERE box_id = errands.box_id AND attempt = errands.attempt
            AND agent != 'shell' AND files = '[]' AND commits = '[]' AND outputs = '[]'
    )""",
)

STEP = (*_SECRETS, *_CLEAN_MACHINES, *_RESULTS)
