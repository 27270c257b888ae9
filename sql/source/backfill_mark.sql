-- Moves the WAL on, so that the stream comes to a position that is later than every commit so far, and
-- gives that position as a number. A standby has to wait until its primary writes.
SELECT (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() + 1
             ELSE pg_logical_emit_message(true, 'walstep.backfill', ''::text) END - '0/0')::int8,
       set_config('synchronous_commit', 'local', true)
