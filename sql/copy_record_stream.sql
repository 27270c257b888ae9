INSERT INTO walstep.streams VALUES ($1, $2, $3, $4::text::pg_lsn)
ON CONFLICT (stream) DO UPDATE SET (timeline, lsn) = (excluded.timeline, excluded.lsn)
