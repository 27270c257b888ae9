-- $1 is a JSON array of rows.
INSERT INTO walstep.tables SELECT * FROM jsonb_populate_recordset(NULL::walstep.tables, $1::jsonb)
ON CONFLICT (schema_name, table_name) DO UPDATE
SET (stream, state, created, copy_oid, definition) =
    (excluded.stream, excluded.state, excluded.created, excluded.copy_oid, excluded.definition)
