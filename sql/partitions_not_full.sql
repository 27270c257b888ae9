-- After table_family.sql: the partitions that lack the REPLICA IDENTITY FULL of their root.
SELECT DISTINCT name FROM family
WHERE relkind = 'r' AND NOT is_full AND root IN (SELECT oid FROM family WHERE is_full)
ORDER BY 1
