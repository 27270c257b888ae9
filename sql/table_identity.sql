-- What a Relation message leaves out about table $1: its primary key, the columns of its replica
-- identity that are generated or outside a column list, and whether all of its partitions send whole
-- old rows (null if it has none).
-- This is asked at each partition's first change, so pg_partition_tree, which locks all, is too slow.
WITH RECURSIVE below (oid) AS (
    SELECT inhrelid FROM pg_inherits WHERE inhparent = $1
    UNION ALL
    SELECT inhrelid FROM below JOIN pg_inherits ON inhparent = below.oid)
SELECT ARRAY(
           SELECT a.attname::text
           FROM pg_constraint k
           JOIN pg_attribute a ON a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey)
           WHERE k.conrelid = $1 AND k.contype = 'p') AS primary_key,
       ARRAY(
           SELECT a.attname::text
           FROM pg_class c
           JOIN pg_index i ON i.indrelid = c.oid
               AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
           JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
           WHERE c.oid = $1 AND (a.attgenerated <> '' OR EXISTS (
               SELECT FROM pg_publication_rel listed
               CROSS JOIN jsonb_to_record(to_jsonb(listed)) newer (prattrs int2[])
               WHERE listed.prrelid = c.oid AND a.attnum <> ALL (newer.prattrs)))) AS perhaps_unsent,
       (SELECT NOT EXISTS (SELECT FROM below JOIN pg_class leaf USING (oid)
                           WHERE leaf.relkind <> 'p' AND leaf.relreplident <> 'f')
        FROM pg_class root
        WHERE root.oid = $1 AND root.relkind = 'p' AND EXISTS (TABLE below)) AS partitions_full
