-- The tables whose rows or columns publication $1 leaves out, and why. Each partition stands alone,
-- since a query on the root would reach its foreign partitions. An extension fills its own tables,
-- unless it has marked them as holding the user's data.
WITH listing AS MATERIALIZED (
    SELECT coalesce(relid::oid, named.oid) AS oid, to_jsonb(t) AS listed
    FROM pg_publication_tables t
    CROSS JOIN LATERAL (SELECT format('%I.%I', schemaname, tablename)::regclass::oid) named (oid)
    LEFT JOIN pg_partition_tree(named.oid) ON true
    WHERE pubname = $1)
SELECT n.nspname::text AS schema, c.relname::text AS name, why, listed IS NOT NULL AS published,
       root.relname::text AS root_name, (SELECT nspname::text FROM pg_namespace WHERE oid = root.relnamespace) AS root_schema,
       ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY 1) AS columns
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_class root ON root.oid = coalesce(pg_partition_root(c.oid), c.oid)
LEFT JOIN listing ON listing.oid = c.oid
CROSS JOIN LATERAL (SELECT CASE
    WHEN c.relpersistence = 'u' THEN 'is unlogged'
    WHEN listed IS NULL THEN 'is not published'
    WHEN listed ->> 'rowfilter' IS NOT NULL THEN 'has a row filter'
    WHEN EXISTS (SELECT FROM pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
                   AND NOT listed -> 'attnames' ? attname) THEN 'has a column list' END) its (why)
WHERE c.relkind = 'r' AND why IS NOT NULL
  AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
  AND NOT EXISTS (SELECT FROM pg_depend d JOIN pg_extension e ON e.oid = d.refobjid
                  WHERE (d.classid, d.objid, d.deptype) = (c.tableoid, c.oid, 'e') AND c.oid <> ALL (coalesce(e.extconfig, '{}')))
ORDER BY 1, 2
