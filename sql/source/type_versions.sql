-- A text that changes when a value of one of the types $1 may print otherwise: with an enum's labels, a
-- composite's attributes, and the names that regclass and its kin show. It is empty if there are none.
WITH RECURSIVE types (oid) AS (
    SELECT unnest($1::oid[])
  UNION
    SELECT part FROM types JOIN pg_type t USING (oid)
    CROSS JOIN LATERAL (
        SELECT greatest(typelem, typbasetype) UNION ALL
        SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid UNION ALL
        SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) parts (part)
    WHERE part > 0),
objects (shown_by, oid, name, namespace) AS (
    SELECT '{regclass}'::regtype[], oid, relname, relnamespace FROM pg_class
    UNION ALL SELECT '{regtype,regprocedure,regoperator}', oid, typname, typnamespace FROM pg_type
    UNION ALL SELECT '{regproc,regprocedure}', oid, proname, pronamespace FROM pg_proc
    UNION ALL SELECT '{regoper,regoperator}', oid, oprname, oprnamespace FROM pg_operator
    UNION ALL SELECT '{regconfig}', oid, cfgname, cfgnamespace FROM pg_ts_config
    UNION ALL SELECT '{regdictionary}', oid, dictname, dictnamespace FROM pg_ts_dict
    UNION ALL SELECT '{regcollation}', oid, collname, collnamespace FROM pg_collation
    UNION ALL SELECT '{regnamespace}', oid, nspname, oid FROM pg_namespace
    UNION ALL SELECT '{regrole,aclitem}', oid, rolname, 'pg_catalog'::regnamespace::oid FROM pg_roles),
versions (version) AS (
    SELECT concat(e.oid, ':', e.xmin) FROM types JOIN pg_enum e ON enumtypid = types.oid
  UNION ALL
    SELECT concat(attrelid, '.', attnum, ':', a.xmin)
    FROM types JOIN pg_type USING (oid) JOIN pg_attribute a ON attrelid = typrelid
  UNION ALL
    SELECT ROW(objects.oid, nspname, name)::text FROM objects JOIN pg_namespace n ON n.oid = namespace
    WHERE shown_by && ARRAY(SELECT oid::regtype FROM types) AND nspname !~ '^pg_(temp|toast)')
SELECT coalesce(md5(string_agg(version, ' ' ORDER BY version COLLATE "C")), '') FROM versions
