-- What a Relation message leaves out about table $1, and about up to $2 tables on either side of it:
-- its primary key and the index that it names as its replica identity, each in its own order,
-- the columns of its replica identity that are generated or outside a column list,
-- whether its key is deferrable, here or in a partition,
-- and whether all of its partitions send whole old rows (null if it has none). The first row is that
-- of $1, even if it has been dropped, and has this statement's snapshot and whether $3 runs.
WITH asked (oid) AS (
    SELECT $1::oid
    UNION ALL (SELECT oid FROM pg_class WHERE oid > $1 AND relkind IN ('r', 'p') ORDER BY oid LIMIT $2)
    UNION ALL (SELECT oid FROM pg_class WHERE oid < $1 AND oid >= 16384 AND relkind IN ('r', 'p')
               ORDER BY oid DESC LIMIT $2))
SELECT asked.oid,
       CASE WHEN asked.oid = $1 THEN pg_current_snapshot()::text END AS snapshot,
       EXISTS (SELECT FROM pg_locks WHERE transactionid::text = $3 AND granted) AS running,
       ARRAY(
           SELECT a.attname::text
           FROM pg_constraint k
           JOIN pg_attribute a ON a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey)
           WHERE k.conrelid = asked.oid AND k.contype = 'p'
           ORDER BY array_position(k.conkey, a.attnum)) AS primary_key,
       ARRAY(
           SELECT a.attname::text
           FROM pg_index i
           JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
           WHERE i.indrelid = asked.oid AND i.indisreplident
           ORDER BY array_position(i.indkey::int2[], a.attnum)) AS index,
       ARRAY(
           SELECT a.attname::text
           FROM pg_class c
           JOIN pg_index i ON i.indrelid = c.oid
               AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
           JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
           WHERE c.oid = asked.oid AND (a.attgenerated <> '' OR EXISTS (
               SELECT FROM pg_publication_rel listed
               CROSS JOIN jsonb_to_record(to_jsonb(listed)) newer (prattrs int2[])
               WHERE listed.prrelid = c.oid AND a.attnum <> ALL (newer.prattrs)))) AS perhaps_unsent,
       (WITH RECURSIVE key (oid) AS (
            SELECT indexrelid FROM pg_index JOIN pg_class c ON c.oid = indrelid
            WHERE indrelid = asked.oid
              AND CASE c.relreplident WHEN 'i' THEN indisreplident WHEN 'n' THEN false ELSE indisprimary END
            UNION ALL
            SELECT inhrelid FROM key JOIN pg_inherits ON inhparent = key.oid)
        SELECT EXISTS (SELECT FROM key JOIN pg_index ON indexrelid = key.oid WHERE NOT indimmediate)
       ) AS deferrable_key,
       -- pg_partition_tree would lock them all.
       (WITH RECURSIVE below (oid) AS (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = asked.oid
            UNION ALL
            SELECT inhrelid FROM below JOIN pg_inherits ON inhparent = below.oid)
        SELECT NOT EXISTS (SELECT FROM below JOIN pg_class leaf USING (oid)
                           -- A partition with no replica identity takes no updates, and sends no old row.
                           WHERE leaf.relkind = 'r' AND EXISTS (
                               SELECT FROM pg_index WHERE indrelid = leaf.oid AND CASE leaf.relreplident
                                   WHEN 'd' THEN indisprimary AND indimmediate WHEN 'i' THEN indisreplident END))
               AND EXISTS (SELECT FROM below JOIN pg_class leaf USING (oid) WHERE leaf.relreplident = 'f' AND leaf.relkind = 'r')
        FROM pg_class root
        WHERE root.oid = asked.oid AND root.relkind = 'p' AND EXISTS (TABLE below)) AS partitions_full
FROM asked
ORDER BY asked.oid <> $1
