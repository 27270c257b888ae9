-- Each table that an --exclude-column may be about, as the JSON of a `Layout`: those named $2 (in
-- schema $1, or in any), those with an oid in $3, and all their descendants.
WITH RECURSIVE family (oid) AS (
    SELECT c.oid
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p')
      AND (c.relname = $2::text AND n.nspname = coalesce($1::text, n.nspname) OR c.oid = ANY ($3::oid[]))
    UNION
    SELECT i.inhrelid FROM pg_inherits i JOIN family ON family.oid = i.inhparent)
SELECT jsonb_build_object(
    'oid', c.oid::int8,
    'name', jsonb_build_object('schema', n.nspname, 'table', c.relname),
    'is_parent', c.relkind = 'p' OR c.relhassubclass,
    'columns', ARRAY(
        SELECT CASE WHEN NOT a.attisdropped THEN a.attname END
        FROM pg_attribute a
        WHERE a.attrelid = c.oid AND a.attnum > 0
        ORDER BY a.attnum))::text
FROM family JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
