INSERT INTO walstep.tables VALUES ($1, $2, $3, $4, $5, $6, $7::text::jsonb)
ON CONFLICT (schema_name, table_name) DO UPDATE
SET (stream, state, created, copy_oid, definition) =
    (excluded.stream, excluded.state, excluded.created, excluded.copy_oid, excluded.definition)
