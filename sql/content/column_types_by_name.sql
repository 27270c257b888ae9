-- The table named $2 in schema $1, as a JSON pair: its oid, and the type of each column by its name.
SELECT json_build_array(c.oid::int8, json_object_agg(a.attname, a.atttypid::int8))::text
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
WHERE n.nspname = $1::text AND c.relname = $2::text
GROUP BY c.oid
