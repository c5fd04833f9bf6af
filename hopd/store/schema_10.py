"""The tenth step of the schema: the idempotency keys of the HTTP API, and how a command ended."""

STEP = (
    "ALTER TABLE runs ADD COLUMN is_plain_exit INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE tasks ADD COLUMN idempotency_key TEXT",
    "ALTER TABLE tasks ADD COLUMN request_digest TEXT",
    "CREATE INDEX tasks_by_idempotency_key ON tasks (user_id, idempotency_key) WHERE idempotency_key IS NOT NULL",
)
