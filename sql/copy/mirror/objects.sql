-- What pg_dump does not print about its entries, which have the catalogs $1, OIDs $2 and kinds $3.
-- With $4, NOT NULL is a constraint that has a name.
-- One row for each: the JSON of a `Described`, or null if it is none, is gone, or is among the details.
SELECT CASE WHEN it.identity IS NULL OR entry.kind = 'DEFAULT' OR con.contype IN ('c', 'n') AND owner.relkind IS DISTINCT FROM 'f'
THEN 'null' ELSE jsonb_strip_nulls(jsonb_build_object(
    'kind', entry.kind,
    'identity', it.identity,
    'schema', coalesce(it.schema, owner.relnamespace::regnamespace::text, CASE WHEN entry.kind = 'SCHEMA' THEN it.name END),
    'name', coalesce(it.name, quote_ident(coalesce(con.conname, tg.tgname, pol.polname, rule.rulename, proc.proname))),
    'tables', ARRAY(
        SELECT jsonb_build_object('schema', n.nspname, 'table', c.relname)
        FROM (SELECT owner.oid, 0 UNION ALL
              SELECT relid::oid, level FROM pg_partition_ancestors(owner.oid) WITH ORDINALITY up (relid, level)
              WHERE level > 1) family (oid, level)
        JOIN pg_class c ON c.oid = family.oid AND c.relkind IN ('r', 'p')
        JOIN pg_namespace n ON n.oid = c.relnamespace
        ORDER BY family.level),
    'refers_to', CASE WHEN con.contype = 'f' THEN ARRAY(
        SELECT jsonb_build_object('schema', n.nspname, 'table', c.relname)
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.oid IN (con.confrelid, pg_partition_root(con.confrelid))) END,
    'root_index', (
        SELECT pg_partition_root(oid)::text FROM pg_class
        WHERE relispartition AND oid = CASE WHEN con.contype IN ('u', 'x') THEN con.conindid ELSE ind.indexrelid END),
    'runs_as_owner', nullif(coalesce(proc.prosecdef, rel.relkind IN ('v', 'm')), false),
    -- pg_dump leaves out a name that is the default, but the target would choose another if it is taken.
    'named_not_nulls', (
        SELECT string_agg(format('CONSTRAINT %I %s, ', conname, pg_get_constraintdef(oid)), '' ORDER BY conkey)
        FROM pg_constraint
        WHERE $4 AND entry.kind = 'TABLE' AND conrelid = rel.oid AND contype = 'n' AND convalidated
          AND (conislocal OR rel.relispartition) AND rel.reloftype = 0),
    'is_permissive', pol.polpermissive,
    'version', (SELECT extversion FROM pg_extension WHERE (tableoid, oid) = (entry.class, entry.oid)),
    -- What no ALTER of ours changes. A child's columns are in whatever order its parents grew.
    'text', CASE entry.kind
        WHEN 'TABLE' THEN concat_ws(' ', rel.relkind, rel.relpersistence, (SELECT amname FROM pg_am WHERE oid = rel.relam), nullif(rel.reloftype, 0)::regtype,
            pg_get_expr(rel.relpartbound, rel.oid),
            (SELECT string_agg(inhparent::regclass::text, ',' ORDER BY inhseqno) FROM pg_inherits WHERE inhrelid = rel.oid),
            (SELECT string_agg(concat_ws(' ', quote_ident(attname), format_type(atttypid, atttypmod),
                                         nullif(attcollation, 0)::regcollation), ', '
                    ORDER BY CASE WHEN NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = rel.oid) THEN attnum END, attname)
             FROM pg_attribute WHERE attrelid = rel.oid AND attnum > 0 AND NOT attisdropped))
        WHEN 'DOMAIN' THEN (
            SELECT concat_ws(' ', format_type(typbasetype, typtypmod), nullif(typcollation, 0)::regcollation)
            FROM pg_type WHERE oid = entry.oid) END,
    'drop', CASE
        WHEN con.oid IS NOT NULL THEN format('ALTER TABLE %s DROP CONSTRAINT %I CASCADE;', con.conrelid::regclass, con.conname)
        WHEN counted.attname IS NOT NULL THEN format('ALTER TABLE %s ALTER %I DROP IDENTITY;', owner.oid::regclass, counted.attname)
        -- A partition's trigger has an entry of its own only while it is not enabled as its parent is.
        WHEN tg.tgparentid <> 0 THEN (
            SELECT format('ALTER TABLE %s %s TRIGGER %I;', tg.tgrelid::regclass,
                          CASE tgenabled WHEN 'D' THEN 'DISABLE' ELSE 'ENABLE' END, tg.tgname)
            FROM pg_trigger WHERE oid = tg.tgparentid)
        -- A table's inheritance children keep their rows.
        WHEN entry.kind = 'TABLE' AND rel.relkind = 'r' THEN format('%sDROP TABLE %s CASCADE;', (
            SELECT string_agg(format('ALTER TABLE IF EXISTS %s NO INHERIT %s; ', inhrelid::regclass, it.identity), '')
            FROM pg_inherits WHERE inhparent = rel.oid), it.identity)
        -- With CASCADE, these would take columns and their values along.
        WHEN entry.kind IN ('SCHEMA', 'EXTENSION', 'TYPE', 'DOMAIN', 'COLLATION') THEN format('DROP %s %s;', entry.kind, it.identity)
        WHEN entry.kind = 'AGGREGATE' THEN format('DROP ROUTINE %s CASCADE;', it.identity)
        WHEN entry.kind <> 'SHELL TYPE' THEN format('DROP %s %s CASCADE;', entry.kind, it.identity) END,
    'rename', CASE
        WHEN con.oid IS NOT NULL THEN format('ALTER TABLE %s RENAME CONSTRAINT %I TO ', con.conrelid::regclass, con.conname)
        WHEN entry.kind IN ('INDEX', 'TYPE', 'DOMAIN', 'COLLATION') THEN format('ALTER %s %s RENAME TO ', entry.kind, it.identity) END,
    'renames_of_parts', CASE WHEN entry.kind = 'TYPE' THEN ARRAY(
        SELECT format('ALTER %s %s RENAME TO ', part.type, part.identity)
        FROM pg_range JOIN pg_depend ON refclassid = entry.class AND refobjid IN (rngtypid, rngmultitypid)
        CROSS JOIN pg_identify_object(classid, objid, 0) part
        WHERE rngtypid = entry.oid AND deptype = 'i' AND (classid = 'pg_proc'::regclass OR objid = rngmultitypid)
        -- A constructor's arguments name the multirange, so that comes last.
        ORDER BY part.type, part.identity) END
))::text END
FROM unnest($1::oid[], $2::oid[], $3::text[]) WITH ORDINALITY entry (class, oid, kind, place)
CROSS JOIN pg_identify_object(nullif(entry.class, 0), entry.oid, 0) it
LEFT JOIN pg_class rel ON (rel.tableoid, rel.oid) = (entry.class, entry.oid)
LEFT JOIN pg_index ind ON ind.indexrelid = rel.oid
LEFT JOIN pg_constraint con ON (con.tableoid, con.oid) = (entry.class, entry.oid)
LEFT JOIN pg_trigger tg ON (tg.tableoid, tg.oid) = (entry.class, entry.oid)
LEFT JOIN pg_policy pol ON (pol.tableoid, pol.oid) = (entry.class, entry.oid)
LEFT JOIN pg_rewrite rule ON (rule.tableoid, rule.oid) = (entry.class, entry.oid)
LEFT JOIN pg_statistic_ext stat ON (stat.tableoid, stat.oid) = (entry.class, entry.oid)
LEFT JOIN pg_proc proc ON (proc.tableoid, proc.oid) = (entry.class, entry.oid)
-- The identity column that a sequence serves.
LEFT JOIN pg_depend tie ON rel.relkind = 'S' AND (tie.classid, tie.objid, tie.deptype) = (entry.class, entry.oid, 'i')
LEFT JOIN pg_attribute counted ON (counted.attrelid, counted.attnum) = (tie.refobjid, tie.refobjsubid)
LEFT JOIN pg_class owner ON owner.oid = coalesce(
    ind.indrelid, con.conrelid, tg.tgrelid, pol.polrelid, rule.ev_class, stat.stxrelid, counted.attrelid, rel.oid)
ORDER BY entry.place
