-- The partitions of the tables named in $1 whose changes do not reach the WAL.
SELECT c.oid::regclass::text
FROM unnest($1::text[]) name
CROSS JOIN pg_partition_tree(name::regclass) tree
JOIN pg_class c ON c.oid = tree.relid
WHERE tree.isleaf AND (c.relpersistence <> 'p' OR c.relkind = 'f')
ORDER BY 1
