-- Locks stream $1's record of the tables that await a load: those with the schemas $2 and names $3,
-- or if $4 is false all others. A load holds these locks until it commits.
SELECT true FROM walstep.tables
WHERE stream = $1 AND state <> 'loaded'
  AND ((schema_name, table_name) IN (SELECT * FROM unnest($2, $3))) = $4
ORDER BY schema_name, table_name
FOR UPDATE
