-- The details of those relations and domains that are among the catalogs $1 and OIDs $2, each as the
-- JSON of a `Described`. With $3, NOT NULL is a constraint that has a name. A foreign table holds no
-- rows, and so is compared and replaced whole.
WITH dumped AS (SELECT DISTINCT * FROM unnest($1::oid[], $2::oid[]) entry (class, oid)),
relations AS MATERIALIZED (
    SELECT c.*, c.oid::regclass::text AS title, jsonb_build_object(
        'schema', c.relnamespace::regnamespace::text,
        'parent', jsonb_build_object(
            'kind', CASE c.relkind WHEN 'v' THEN 'VIEW' WHEN 'f' THEN 'FOREIGN TABLE' ELSE 'TABLE' END,
            'identity', c.oid::regclass::text),
        'tables', ARRAY(
            SELECT jsonb_build_object('schema', n.nspname, 'table', member.relname)
            FROM (SELECT c.oid, 0 UNION ALL
                  SELECT relid::oid, level FROM pg_partition_ancestors(c.oid) WITH ORDINALITY up (relid, level)
                  WHERE level > 1) family (oid, level)
            JOIN pg_class member ON member.oid = family.oid AND member.relkind IN ('r', 'p')
            JOIN pg_namespace n ON n.oid = member.relnamespace
            ORDER BY family.level)) AS common
    FROM pg_class c JOIN dumped ON (dumped.class, dumped.oid) = (c.tableoid, c.oid)
    WHERE c.relkind IN ('r', 'p', 'v', 'f')),
domains AS (
    SELECT t.*, t.oid::regtype::text AS title, jsonb_build_object(
        'schema', t.typnamespace::regnamespace::text,
        'parent', jsonb_build_object('kind', 'DOMAIN', 'identity', t.oid::regtype::text)) AS common
    FROM pg_type t JOIN dumped ON (dumped.class, dumped.oid) = (t.tableoid, t.oid)
    WHERE t.typtype = 'd'),
-- `lead` begins the statements that `making` and `undoing` end. A detail whose text is null is absent.
-- One that cannot be made has a statement for its text, which is only ever tried (trial.rs).
details (common, kind, identity, name, text, lead, making, undoing) AS (
    SELECT r.common || CASE WHEN d.kind = 'DEFAULT' THEN jsonb_build_object('id', ARRAY[def.tableoid::int8, def.oid::int8]) ELSE '{}' END,
           d.kind, format('%s.%I', r.title, a.attname), d.name, d.text,
           format('ALTER TABLE %s', CASE WHEN d.kind = 'NOT NULL' THEN '' ELSE 'ONLY ' END || r.title), d.making, d.undoing
    FROM relations r
    JOIN pg_attribute a ON a.attrelid = r.oid AND a.attnum > 0 AND NOT a.attisdropped
    JOIN pg_type t ON t.oid = a.atttypid
    LEFT JOIN pg_attrdef def ON (def.adrelid, def.adnum) = (a.attrelid, a.attnum)
    LEFT JOIN pg_constraint nn ON $3 AND nn.conrelid = r.oid AND nn.contype = 'n' AND nn.conkey[1] = a.attnum AND nn.coninhcount = 0
    CROSS JOIN LATERAL (SELECT pg_get_expr(def.adbin, r.oid), format('ALTER %I ', a.attname) OFFSET 0) its (expression, alter)
    -- An option that starts with pg_ is the server's own, and differs from server to server.
    CROSS JOIN LATERAL (SELECT array_agg(option) FROM unnest(a.attoptions) option WHERE option !~ '^pg_') chosen (options)
    CROSS JOIN LATERAL (VALUES
        ('NOT NULL', quote_ident(nn.conname), CASE WHEN a.attnotnull THEN concat_ws(' ', quote_ident(nn.conname), pg_get_constraintdef(nn.oid)) END,
         coalesce('ADD CONSTRAINT ' || quote_ident(nn.conname) || ' ' || pg_get_constraintdef(nn.oid), its.alter || 'SET NOT NULL'),
         its.alter || 'DROP NOT NULL'),
        ('DEFAULT', NULL, CASE WHEN a.attgenerated = '' THEN its.expression END,
         its.alter || 'SET DEFAULT ' || its.expression, its.alter || 'DROP DEFAULT'),
        ('GENERATED COLUMN', NULL, CASE WHEN a.attgenerated <> '' THEN format(
             'ALTER TABLE %s ADD walstep_trial %s GENERATED ALWAYS AS (%s) %s;', r.title, format_type(a.atttypid, a.atttypmod),
             its.expression, CASE a.attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END) END, NULL, NULL),
        ('STATISTICS TARGET', NULL, nullif(a.attstattarget, -1)::text,
         its.alter || 'SET STATISTICS ' || a.attstattarget, its.alter || 'SET STATISTICS -1'),
        ('STORAGE', NULL, nullif(a.attstorage, t.typstorage)::text,
         its.alter || 'SET STORAGE ' || ('{"p": "PLAIN", "e": "EXTERNAL", "m": "MAIN", "x": "EXTENDED"}'::jsonb ->> a.attstorage::text),
         its.alter || 'SET STORAGE ' || ('{"p": "PLAIN", "e": "EXTERNAL", "m": "MAIN", "x": "EXTENDED"}'::jsonb ->> t.typstorage::text)),
        ('COMPRESSION', NULL, nullif(a.attcompression::text, ''),
         its.alter || 'SET COMPRESSION ' || CASE a.attcompression WHEN 'l' THEN 'lz4' ELSE 'pglz' END, its.alter || 'SET COMPRESSION default'),
        ('COLUMN OPTIONS', NULL, chosen.options::text,
         its.alter || 'SET (' || array_to_string(chosen.options, ', ') || ')', its.alter || 'RESET (n_distinct, n_distinct_inherited)')
    ) d (kind, name, text, making, undoing)
    WHERE r.relkind <> 'f' OR d.kind = 'DEFAULT'
  UNION ALL
    SELECT r.common, d.kind, r.title, NULL, d.text, 'ALTER TABLE ' || r.title, d.making, d.undoing
    FROM relations r CROSS JOIN LATERAL (VALUES
        ('PARTITION KEY', format('CREATE TABLE %1$s (LIKE %1$s) PARTITION BY ', r.title) || pg_get_partkeydef(r.oid) || ';', NULL, NULL),
        ('ROW SECURITY', nullif(r.relrowsecurity, false)::text, 'ENABLE ROW LEVEL SECURITY', 'DISABLE ROW LEVEL SECURITY'),
        ('FORCED ROW SECURITY', nullif(r.relforcerowsecurity, false)::text, 'FORCE ROW LEVEL SECURITY', 'NO FORCE ROW LEVEL SECURITY'),
        -- pg_dump prints USING INDEX with that index.
        ('REPLICA IDENTITY', CASE WHEN r.relreplident IN ('f', 'n') THEN r.relreplident::text END,
         'REPLICA IDENTITY ' || CASE r.relreplident WHEN 'f' THEN 'FULL' ELSE 'NOTHING' END, 'REPLICA IDENTITY DEFAULT')
    ) d (kind, text, making, undoing)
    WHERE r.relkind IN ('r', 'p')
  UNION ALL
    SELECT r.common, 'OPTION', format('%s on %s', o.name, r.title), NULL, o.value, 'ALTER TABLE ' || r.title,
           format('SET (%s = %L)', o.name, o.value), format('RESET (%s)', o.name)
    FROM relations r CROSS JOIN LATERAL (
        SELECT option_name, option_value FROM pg_options_to_table(r.reloptions) UNION ALL
        SELECT 'toast.' || option_name, option_value FROM pg_class toast, pg_options_to_table(toast.reloptions)
        WHERE toast.oid = r.reltoastrelid) o (name, value)
    WHERE r.relkind IN ('r', 'p')
  UNION ALL
    SELECT coalesce(r.common, t.common) || jsonb_build_object('id', ARRAY[c.tableoid::int8, c.oid::int8]),
           'CHECK', format('%I on %s', c.conname, coalesce(r.title, t.title)), quote_ident(c.conname),
           pg_get_constraintdef(c.oid), coalesce('ALTER TABLE ' || r.title, 'ALTER DOMAIN ' || t.title),
           format('ADD CONSTRAINT %I %s', c.conname, pg_get_constraintdef(c.oid)), format('DROP CONSTRAINT %I', c.conname)
    FROM pg_constraint c
    LEFT JOIN relations r ON r.oid = c.conrelid AND r.relkind <> 'f'
    LEFT JOIN domains t ON t.oid = c.contypid
    WHERE c.contype = 'c' AND c.coninhcount = 0 AND coalesce(r.oid, t.oid) IS NOT NULL
  UNION ALL
    SELECT t.common, d.kind, t.title, NULL, d.text, 'ALTER DOMAIN ' || t.title, d.making, d.undoing
    FROM domains t CROSS JOIN LATERAL (VALUES
        ('NOT NULL', CASE WHEN t.typnotnull THEN '' END, 'SET NOT NULL', 'DROP NOT NULL'),
        ('DEFAULT', pg_get_expr(t.typdefaultbin, 0), 'SET DEFAULT ' || pg_get_expr(t.typdefaultbin, 0), 'DROP DEFAULT')
    ) d (kind, text, making, undoing))
SELECT (common || jsonb_strip_nulls(jsonb_build_object(
    'kind', kind, 'identity', identity, 'name', name, 'text', CASE WHEN making IS NULL THEN text END,
    'create', lead || ' ' || making || ';',
    'drop', lead || ' ' || undoing || ';',
    'rename', lead || ' RENAME CONSTRAINT ' || name || ' TO ')))::text
FROM details
WHERE text IS NOT NULL
-- Checks come first, or a target of 18 might give a check's name to a NOT NULL that has none.
ORDER BY kind <> 'CHECK', identity COLLATE "C", kind
