-- After with_partitions.sql: the tables on which UPDATE and DELETE fail once they are published. With $2,
-- also the partitioned tables with no key that they belong to.
, keyless AS (SELECT * FROM checked WHERE NOT is_full AND identity IS NULL AND relpersistence = 'p')
SELECT DISTINCT name FROM keyless
WHERE relkind = 'r' OR $2 AND oid IN (SELECT root FROM keyless WHERE relkind = 'r')
ORDER BY 1
