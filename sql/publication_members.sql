-- The tables that publication $1 lists, or takes in with its schemas $2 or with all tables, without
-- the partitions that come along with them. Unlike pg_publication_tables, it waits for no lock.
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
SELECT member.oid, n.nspname::text AS schema, relname::text AS "table"
FROM member
JOIN pg_namespace n ON n.oid = relnamespace
WHERE member.oid NOT IN (
    SELECT part.oid FROM member part CROSS JOIN pg_partition_ancestors(part.oid) above
    WHERE part.relispartition AND above.relid <> part.oid AND above.relid IN (SELECT oid FROM member))
ORDER BY n.nspname, relname
