-- The tables of the schemas $1, or of all schemas if it is empty, without the partitions that come
-- along with them. An extension's table that belongs to another role is not the user's data, and
-- neither are the tables that pg_repack makes while it works.
SELECT json_build_object('schema', n.nspname, 'table', c.relname)::text
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND c.oid >= 16384
  AND (cardinality($1::text[]) = 0 OR n.nspname = ANY ($1))
  AND NOT EXISTS (
      SELECT FROM pg_partition_ancestors(c.oid) above
      JOIN pg_class parent ON parent.oid = above.relid AND parent.oid <> c.oid
      JOIN pg_namespace home ON home.oid = parent.relnamespace
      WHERE cardinality($1) = 0 OR home.nspname = ANY ($1))
  AND (pg_has_role(c.relowner, 'USAGE') OR NOT EXISTS (
      SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e')))
  AND NOT (n.nspname = 'repack' AND EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_repack'))
ORDER BY n.nspname, c.relname
