-- The bytes in table $1 and its partitions.
SELECT sum(pg_table_size(oid))::int8
FROM (SELECT $1::text::regclass UNION SELECT relid FROM pg_partition_tree($1::text::regclass)) family (oid)
