-- Whether a new snapshot sees transaction $1, which has committed. The stream gives only the low 32
-- bits of its id, so the whole one is taken to be that nearest to the present.
SELECT pg_visible_in_snapshot((next + ((($1::int8 - next) << 32) >> 32))::text::xid8, snapshot)
FROM pg_current_snapshot() snapshot, LATERAL (SELECT pg_snapshot_xmax(snapshot)::text::int8) x (next)
