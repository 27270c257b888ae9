-- What a Relation message leaves out about table $1: its primary key, and whether all of its
-- partitions send whole old rows (null if it has none).
SELECT ARRAY(
           SELECT a.attname::text
           FROM pg_constraint k
           JOIN pg_attribute a ON a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey)
           WHERE k.conrelid = $1 AND k.contype = 'p') AS primary_key,
       (SELECT bool_and(leaf.relreplident = 'f')
        FROM pg_class root
        CROSS JOIN pg_partition_tree(root.oid) tree
        JOIN pg_class leaf ON leaf.oid = tree.relid
        WHERE root.oid = $1 AND root.relkind = 'p' AND tree.isleaf) AS partitions_full
