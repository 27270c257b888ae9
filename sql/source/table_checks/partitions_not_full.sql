-- After with_partitions.sql: the partitions that lack the REPLICA IDENTITY FULL of their root.
SELECT DISTINCT name FROM checked
WHERE relkind = 'r' AND NOT is_full AND root IN (SELECT oid FROM checked WHERE is_full)
ORDER BY 1
