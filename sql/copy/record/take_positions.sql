-- Removes the positions of the tables with the schemas $1 and names $2, where they are those in $3.
DELETE FROM walstep.positions
WHERE (schema_name, table_name, lsn::text) IN (SELECT * FROM unnest($1, $2, $3))
RETURNING true
