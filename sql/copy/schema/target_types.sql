-- For each type or collation (by $3) with the schemas $1 and names $2, in that order: its labels if
-- it is an enum, none if it is something else, and null if it does not exist.
SELECT CASE WHEN coalesce(t.oid, c.oid) IS NOT NULL
            THEN ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) END
FROM unnest($1::text[], $2::text[], $3::text[]) WITH ORDINALITY wanted (schema_name, name, kind, place)
LEFT JOIN pg_namespace n ON n.nspname = wanted.schema_name::name
LEFT JOIN pg_type t ON wanted.kind = 'TYPE' AND (t.typnamespace, t.typname) = (n.oid, wanted.name::name)
LEFT JOIN LATERAL (SELECT oid FROM pg_collation
                   WHERE wanted.kind = 'COLLATION' AND (collnamespace, collname) = (n.oid, wanted.name::name) LIMIT 1) c ON true
ORDER BY wanted.place
