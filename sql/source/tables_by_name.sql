-- The tables that now have the names in $1 and $2, each as a JSON pair of its name and the rest.
-- A table counts as published if it is among the OIDs in $3, or is a partition of such a table.
SELECT json_build_array(to_json(name.*), json_build_object(
    'oid', c.oid::int8,
    'persistence', CASE WHEN c.relkind = 'f' THEN 'Foreign' WHEN c.relpersistence = 'p' THEN 'Logged' ELSE 'Unlogged' END,
    'published', c.oid = ANY ($3::oid[])
                 OR EXISTS (SELECT FROM pg_partition_ancestors(c.oid) WHERE relid::oid = ANY ($3::oid[])),
    'in_extension', EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e')),
    'columns', ARRAY(SELECT attname FROM pg_attribute
                     WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)))::text
FROM unnest($1::text[], $2::text[]) name (schema, "table")
JOIN pg_namespace n ON n.nspname = name.schema::name
JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = name."table"::name AND c.relkind IN ('r', 'p', 'f')
