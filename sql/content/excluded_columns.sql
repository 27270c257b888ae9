-- Tables as the JSON of a `Layout`. The family of an exclusion is the tables named $2 (in schema
-- $1, or in any if that is null), the tables with an oid in $3, and all their descendants. The
-- relations with an oid in $4 are listed too. $5 is the stream's slot.
WITH RECURSIVE family (oid) AS (
    SELECT c.oid
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p')
      AND (c.relname = $2::text AND n.nspname = coalesce($1::text, n.nspname) OR c.oid = ANY ($3::oid[]))
    UNION
    SELECT i.inhrelid FROM pg_inherits i JOIN family ON family.oid = i.inhparent),
wanted (oid, is_in_family) AS (
    SELECT oid, bool_or(is_in_family)
    FROM (SELECT oid, true FROM family UNION ALL SELECT unnest($4::oid[]), false) AS asked (oid, is_in_family)
    GROUP BY oid)
SELECT jsonb_build_object(
    'oid', c.oid::int8,
    'name', jsonb_build_object('schema', n.nspname, 'table', c.relname),
    'is_in_family', is_in_family,
    'is_parent', c.relkind = 'p' OR c.relhassubclass,
    'ancestors', ARRAY(
        SELECT relid::oid::int8 FROM pg_partition_ancestors(c.oid) WHERE c.relispartition AND relid <> c.oid),
    'columns', ARRAY(
        SELECT jsonb_build_object(
            'name', CASE WHEN NOT a.attisdropped THEN a.attname END,
            'is_generated', a.attgenerated <> '',
            'is_key', EXISTS (
                SELECT FROM pg_index i
                WHERE i.indrelid = c.oid AND (i.indisprimary OR i.indisreplident)
                  AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1])),
            'altered_by', CASE WHEN age(a.xmin) >= 0 THEN a.xmin::text::int8 END,
            -- A transaction below the slot's catalog_xmin ended before all that the slot still holds.
            'may_be_in_backlog', age(a.xmin) BETWEEN 0 AND (
                SELECT coalesce(max(age(catalog_xmin)), -1) FROM pg_replication_slots WHERE slot_name = $5::text))
        FROM pg_attribute a
        WHERE a.attrelid = c.oid AND a.attnum > 0
        ORDER BY a.attnum))::text
FROM wanted JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
ORDER BY c.oid
