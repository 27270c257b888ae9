INSERT INTO walstep.types VALUES ($1, $2, $3::text::jsonb)
ON CONFLICT (stream, source_oid) DO UPDATE SET definition = excluded.definition
