-- After with_partitions.sql: the tables that inherit from those, and are not among them.
, heirs (oid) AS (
    SELECT i.inhrelid FROM checked JOIN pg_inherits i ON i.inhparent = checked.oid AND checked.relkind = 'r'
    UNION
    SELECT i.inhrelid FROM heirs JOIN pg_inherits i ON i.inhparent = heirs.oid
)
SELECT json_build_object('schema', n.nspname, 'table', c.relname)::text
FROM (SELECT oid FROM heirs EXCEPT SELECT oid FROM checked) child
JOIN pg_class c USING (oid)
JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relpersistence <> 't'
ORDER BY n.nspname, c.relname
