INSERT INTO walstep.streams AS known VALUES ($1, $2, $3, $4::text::pg_lsn)
ON CONFLICT (stream) DO UPDATE
SET (format, timeline, lsn) = (greatest(known.format, excluded.format), excluded.timeline, excluded.lsn)
