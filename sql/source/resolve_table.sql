-- The table that a person means by $1, under the search path that their own SQL would have.
-- It comes as a JSON pair: its name, and whether it can be published.
-- An OID below 16384 is the system's own, and Postgres publishes no such table.
WITH path AS MATERIALIZED (
    SELECT pg_catalog.set_config('search_path', reset_val, true)
    FROM pg_catalog.pg_settings WHERE name = 'search_path')
SELECT pg_catalog.json_build_array(
    pg_catalog.json_build_object('schema', n.nspname, 'table', c.relname),
    c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AND c.oid >= 16384)::pg_catalog.text
FROM (SELECT pg_catalog.to_regclass($1)::pg_catalog.oid AS oid FROM path OFFSET 0) found
JOIN pg_catalog.pg_class c ON c.oid = found.oid
JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
