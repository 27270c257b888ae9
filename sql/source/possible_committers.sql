-- The transactions that have written to these tables or their partitions, and may be in their commit.
-- With $2, any may be. A session's state is hidden from some roles.
SELECT DISTINCT own.transactionid::text
FROM pg_locks written
JOIN pg_locks own ON own.virtualtransaction = written.virtualtransaction
                 AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock' AND own.granted
LEFT JOIN pg_stat_activity session ON session.pid = written.pid
WHERE written.granted AND written.mode = 'RowExclusiveLock'
  AND written.database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND (written.relation = ANY ($1)
       OR EXISTS (SELECT FROM pg_partition_ancestors(written.relation) WHERE relid = ANY ($1)))
  AND ($2 OR session.state IS DISTINCT FROM 'idle in transaction')
  -- A prepared transaction has no session, and is committed by another's COMMIT PREPARED.
  AND ($2 OR written.pid IS NOT NULL OR EXISTS (
      SELECT FROM pg_stat_activity other
      WHERE other.datname = current_database() AND other.pid <> pg_backend_pid()
        AND coalesce(other.state, '') NOT LIKE 'idle%'
        AND (other.state IS DISTINCT FROM 'active' OR other.query ~* '\mcommit\M.*\mprepared\M|^$'
             -- The text may have been cut short within a comment that comes first.
             OR other.query ~ '^\s*(/\*|--)' AND octet_length(other.query) + 4
                >= pg_size_bytes(current_setting('track_activity_query_size')))
        AND other.backend_type IS DISTINCT FROM 'walsender'))
