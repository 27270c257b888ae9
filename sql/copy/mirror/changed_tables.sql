-- The tables whose details the transaction $1, or a later one, has changed, each named as in SQL.
-- Dropping a default or a check also updates the column's or the table's row.
SELECT DISTINCT format('%I.%I', n.nspname, c.relname)
FROM (SELECT oid, xmin FROM pg_class
      UNION ALL SELECT owner.oid, toast.xmin FROM pg_class owner JOIN pg_class toast ON toast.oid = owner.reltoastrelid
      UNION ALL SELECT attrelid, xmin FROM pg_attribute
      UNION ALL SELECT adrelid, xmin FROM pg_attrdef
      UNION ALL SELECT conrelid, xmin FROM pg_constraint) piece (oid, version)
JOIN pg_class c USING (oid)
JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE age(version) <= (SELECT age($1::text::xid)) AND c.relkind IN ('r', 'p')
  AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'walstep')
  AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))
