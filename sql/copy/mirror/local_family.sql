-- Table $1 and the tables below it, if they store rows here and are not in $2.
WITH RECURSIVE family (oid) AS (
    SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = family.oid)
SELECT oid::regclass::text FROM family JOIN pg_class USING (oid)
WHERE relkind = 'r' AND NOT EXISTS (SELECT FROM unnest($2::text[]) name WHERE to_regclass(name) = family.oid)
