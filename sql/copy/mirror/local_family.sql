-- For table $1 and each table below it that holds rows here, but for those in $2: a query that gives one
-- of its rows.
WITH RECURSIVE family (oid) AS (
    SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = family.oid)
SELECT format('SELECT FROM ONLY %s LIMIT 1;', oid::regclass) FROM family JOIN pg_class USING (oid)
WHERE relkind = 'r' AND NOT EXISTS (SELECT FROM unnest($2::text[]) name WHERE to_regclass(name) = family.oid)
