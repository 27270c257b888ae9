-- After with_partitions.sql: the partitions whose changes do not reach the WAL.
SELECT DISTINCT n.nspname::text AS schema, c.relname::text AS "table"
FROM checked
JOIN pg_class c USING (oid)
JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind = 'f' OR c.relkind = 'r' AND c.relpersistence <> 'p'
ORDER BY 1, 2
