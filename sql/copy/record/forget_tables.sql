-- Removes all record of the tables with the schemas $1 and names $2.
WITH gone (schema_name, table_name) AS (SELECT * FROM unnest($1, $2)),
positions AS (DELETE FROM walstep.positions WHERE (schema_name, table_name) IN (TABLE gone))
DELETE FROM walstep.tables WHERE (schema_name, table_name) IN (TABLE gone)
