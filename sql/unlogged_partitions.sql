-- After table_family.sql: the partitions whose changes do not reach the WAL.
SELECT DISTINCT name FROM family
WHERE relkind = 'f' OR relkind = 'r' AND relpersistence <> 'p'
ORDER BY 1
