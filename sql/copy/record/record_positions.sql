-- Puts the tables with the schemas $1 and names $2 at position $3.
INSERT INTO walstep.positions SELECT *, $3::pg_lsn FROM unnest($1, $2)
ON CONFLICT (schema_name, table_name) DO UPDATE SET lsn = excluded.lsn
