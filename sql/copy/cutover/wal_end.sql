-- The end of the source's WAL, with any commit that is not flushed yet. The server flushes its last page
-- only for a commit, so if there is WAL to flush, this statement takes an id and commits.
SELECT lsn::text,
       CASE WHEN pg_is_in_recovery() THEN NULL WHEN pg_current_wal_flush_lsn() < lsn THEN pg_current_xact_id()::text END
FROM (SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END
      OFFSET 0) wal (lsn)
