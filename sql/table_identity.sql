-- What a Relation message leaves out about table $1: its primary key, and whether all of its
-- partitions send whole old rows (null if it has none).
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
       (SELECT NOT EXISTS (SELECT FROM below JOIN pg_class leaf USING (oid)
                           WHERE leaf.relkind <> 'p' AND leaf.relreplident <> 'f')
        FROM pg_class root
        WHERE root.oid = $1 AND root.relkind = 'p' AND EXISTS (TABLE below)) AS partitions_full
