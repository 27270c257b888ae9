-- After with_partitions.sql: the partitions whose changes do not reach the WAL.
SELECT json_build_object('schema', n.nspname, 'table', c.relname)::text
FROM checked
JOIN pg_class c USING (oid)
JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind = 'f' OR c.relkind = 'r' AND c.relpersistence <> 'p'
GROUP BY n.nspname, c.relname
ORDER BY n.nspname, c.relname
