-- The tables that now have the names in $1 and $2, each with the tables that it is a partition of.
SELECT name.schema, name."table", c.oid,
       ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid)) AS ancestors
FROM unnest($1::text[], $2::text[]) name (schema, "table")
JOIN pg_namespace n ON n.nspname = name.schema::name
JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = name."table"::name AND c.relkind IN ('r', 'p', 'f')
