-- The tables that publication $1 lists, or covers through its schemas $2 or through all tables, without
-- the partitions that come along with them. Each is JSON, with its column list and row filter.
-- Unlike pg_publication_tables, this query waits for no lock.
WITH member AS (
    SELECT c.oid, c.relnamespace, c.relname, c.relispartition
    FROM pg_publication p
    CROSS JOIN LATERAL (
        SELECT prrelid FROM pg_publication_rel WHERE prpubid = p.oid
        UNION
        SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE (p.puballtables OR n.nspname = ANY ($2::text[]))
          AND c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AND c.oid >= 16384) chosen (oid)
    JOIN pg_class c ON c.oid = chosen.oid
    WHERE p.pubname = $1)
SELECT json_build_object(
    'oid', member.oid::int8, 'schema', n.nspname, 'table', relname, 'columns', listed.columns,
    'filter', CASE WHEN listed.filter_reads IS NOT NULL
                   THEN json_build_object('condition', listed.condition, 'reads', listed.filter_reads) END)::text
FROM member
JOIN pg_namespace n ON n.oid = relnamespace
-- Postgres 14 lacks both columns, so there the names below resolve to these nulls.
CROSS JOIN (SELECT NULL::int2vector, NULL::pg_node_tree) before_15 (prattrs, prqual)
LEFT JOIN LATERAL (
    SELECT CASE WHEN prattrs IS NOT NULL THEN ARRAY(
               SELECT attname::text FROM pg_attribute
               WHERE attrelid = prrelid AND attnum = ANY (prattrs::int2[]) ORDER BY attnum) END AS columns,
           CASE WHEN prqual IS NOT NULL THEN ARRAY(
               SELECT attname::text FROM pg_attribute
               WHERE attrelid = prrelid AND prqual::text LIKE '%:varattno ' || attnum || ' %' ORDER BY attnum) END AS filter_reads,
           -- Printing a filter would wait for an exclusive lock on its table.
           CASE WHEN prqual IS NOT NULL AND prrelid NOT IN (
               SELECT relation FROM pg_locks WHERE locktype = 'relation' AND mode = 'AccessExclusiveLock'
                 AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))
           THEN pg_get_expr(prqual, prrelid) END AS condition
    FROM pg_publication_rel
    WHERE prrelid = member.oid AND prpubid = (SELECT oid FROM pg_publication WHERE pubname = $1)) listed ON true
WHERE member.oid NOT IN (
    SELECT part.oid FROM member part CROSS JOIN pg_partition_ancestors(part.oid) above
    WHERE part.relispartition AND above.relid <> part.oid AND above.relid IN (SELECT oid FROM member))
ORDER BY n.nspname, relname
