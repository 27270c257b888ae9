-- The transactions that have written to these tables or their partitions, and may be in their commit.
-- A session's state is hidden from some roles.
SELECT DISTINCT own.transactionid::text
FROM pg_locks written
JOIN pg_locks own ON own.virtualtransaction = written.virtualtransaction
                 AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock' AND own.granted
LEFT JOIN pg_stat_activity session ON session.pid = written.pid
WHERE written.granted AND written.mode = 'RowExclusiveLock'
  AND written.database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND (written.relation = ANY ($1)
       OR EXISTS (SELECT FROM pg_partition_ancestors(written.relation) WHERE relid = ANY ($1)))
  AND session.state IS DISTINCT FROM 'idle in transaction'
