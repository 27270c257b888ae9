-- The tables that one of the transactions $1 has altered, if other sessions cannot see its commit yet.
SELECT DISTINCT held.relation
FROM pg_locks running
JOIN pg_locks held USING (virtualtransaction)
WHERE running.transactionid::text = ANY ($1::text[]) AND running.granted
  AND running.mode = 'ExclusiveLock'
  AND held.locktype = 'relation' AND held.mode = 'AccessExclusiveLock' AND held.granted
