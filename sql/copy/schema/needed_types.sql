-- The types and collations behind the columns of the tables $1, each as the JSON of a
-- `SourceType`, and ahead of those that are built on it.
WITH RECURSIVE uses (relation, type, coll, depth) AS (
    SELECT attrelid, atttypid, attcollation, 0
    FROM pg_attribute
    WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped
      -- Objects below this OID come with Postgres.
      AND (atttypid >= 16384 OR attcollation >= 16384)
  UNION
    SELECT uses.relation, part.type, part.coll, uses.depth + 1
    FROM uses
    JOIN pg_type t ON t.oid = uses.type AND t.oid >= 16384
    CROSS JOIN LATERAL (
        SELECT greatest(t.typelem, t.typbasetype), t.typcollation UNION ALL
        SELECT atttypid, attcollation FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped UNION ALL
        SELECT rngsubtype, rngcollation FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) part (type, coll)),
needed (rank, object) AS (
    SELECT 2147483647, jsonb_build_object(
        'kind', 'collation', 'oid', c.oid::int8, 'schema', n.nspname, 'name', c.collname,
        'tables', ARRAY(SELECT DISTINCT relation::int8 FROM uses WHERE coll = c.oid),
        -- The columns that hold a locale have other names in each version.
        'options', concat_ws(', ',
            'provider = ' || CASE c.collprovider WHEN 'i' THEN 'icu' WHEN 'b' THEN 'builtin' ELSE 'libc' END,
            CASE WHEN c.collprovider = 'c' THEN format('lc_collate = %L, lc_ctype = %L', c.collcollate, c.collctype)
                 ELSE format('locale = %L', coalesce(to_jsonb(c) ->> 'colllocale', to_jsonb(c) ->> 'colliculocale', c.collcollate)) END,
            'rules = ' || quote_literal(to_jsonb(c) ->> 'collicurules'),
            'deterministic = ' || c.collisdeterministic))
    FROM pg_collation c JOIN pg_namespace n ON n.oid = c.collnamespace
    WHERE c.oid >= 16384 AND c.oid IN (SELECT coll FROM uses)
  UNION ALL
    SELECT used.depth, jsonb_build_object(
        'kind', CASE t.typtype WHEN 'e' THEN 'enum' WHEN 'd' THEN 'domain' ELSE 'other' END,
        'oid', t.oid::int8, 'schema', n.nspname, 'name', t.typname, 'tables', used.tables,
        'labels', ARRAY(SELECT jsonb_build_object('oid', oid::int8, 'text', enumlabel, 'version', xmin::text)
                        FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder),
        'extension', (SELECT extname FROM pg_depend JOIN pg_extension ON pg_extension.oid = refobjid
                      WHERE (classid, objid, deptype) = (t.tableoid, t.oid, 'e')),
        'printed', format_type(t.oid, NULL),
        'base', format_type(t.typbasetype, t.typtypmod),
        'collation', (SELECT nullif(t.typcollation, base.typcollation)::regcollation::text FROM pg_type base WHERE base.oid = t.typbasetype),
        'checks', ARRAY(SELECT format('CONSTRAINT %I %s', conname, pg_get_constraintdef(oid))
                        FROM pg_constraint WHERE contypid = t.oid AND contype = 'c' AND convalidated ORDER BY conname))
    FROM (SELECT type, max(depth) AS depth, array_agg(DISTINCT relation::int8) AS tables FROM uses GROUP BY type) used
    JOIN pg_type t ON t.oid = used.type AND t.oid >= 16384 AND (t.typtype = 'd' OR t.typoutput <> 'array_out'::regproc)
    JOIN pg_namespace n ON n.oid = t.typnamespace)
SELECT object::text FROM needed ORDER BY rank DESC, object ->> 'oid'
