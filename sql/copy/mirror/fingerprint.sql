-- Two texts that change when the schema does: `details` with a table's columns, defaults, checks and
-- options, and `objects` with all else. This takes no locks, and passes over temporary objects, our
-- own, and what TRUNCATE and VACUUM change. A catalog row gets a new xmin with every change.
WITH spaces AS (SELECT oid, xmin FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'walstep')),
relations AS (SELECT * FROM pg_class WHERE relnamespace IN (SELECT oid FROM spaces)),
pieces (is_detail, xmin, acl) AS (
    SELECT relkind IN ('r', 'p'), a.xmin, CASE WHEN attacl IS NOT NULL THEN concat(attrelid, attname, attacl) END
    FROM pg_attribute a JOIN relations ON oid = attrelid WHERE attnum > 0
    UNION ALL SELECT relkind IN ('r', 'p'), d.xmin, NULL FROM pg_attrdef d JOIN relations ON relations.oid = adrelid
    UNION ALL SELECT coalesce(relkind IN ('r', 'p') AND contype IN ('c', 'n'), false), c.xmin, NULL
    FROM pg_constraint c LEFT JOIN relations ON relations.oid = conrelid WHERE connamespace IN (SELECT oid FROM spaces)),
versions (xmin) AS (
    SELECT xmin FROM spaces
    UNION ALL SELECT xmin FROM pieces WHERE NOT is_detail
    UNION ALL SELECT xmin FROM pg_type WHERE typnamespace IN (SELECT oid FROM spaces)
    UNION ALL SELECT xmin FROM pg_index WHERE indrelid IN (SELECT oid FROM relations)
    UNION ALL SELECT xmin FROM pg_inherits WHERE inhrelid IN (SELECT oid FROM relations)
    UNION ALL SELECT xmin FROM pg_sequence WHERE seqrelid IN (SELECT oid FROM relations)
    UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM relations)
    UNION ALL SELECT xmin FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM relations)
    UNION ALL SELECT xmin FROM pg_depend
        WHERE deptype = 'e' OR classid = 'pg_class'::regclass AND objid IN (SELECT oid FROM relations WHERE relkind = 'S')
    UNION ALL SELECT xmin FROM pg_proc WHERE pronamespace IN (SELECT oid FROM spaces)
    UNION ALL SELECT xmin FROM pg_description WHERE classoid <> 'pg_publication'::regclass
    UNION ALL SELECT xmin FROM pg_enum
    UNION ALL SELECT xmin FROM pg_policy
    UNION ALL SELECT xmin FROM pg_statistic_ext
    UNION ALL SELECT xmin FROM pg_extension
    UNION ALL SELECT xmin FROM pg_default_acl
    UNION ALL SELECT xmin FROM pg_collation
    UNION ALL SELECT xmin FROM pg_operator
    UNION ALL SELECT xmin FROM pg_opclass
    UNION ALL SELECT xmin FROM pg_opfamily
    UNION ALL SELECT xmin FROM pg_amop
    UNION ALL SELECT xmin FROM pg_amproc
    UNION ALL SELECT xmin FROM pg_am
    UNION ALL SELECT xmin FROM pg_transform
    UNION ALL SELECT xmin FROM pg_cast
    UNION ALL SELECT xmin FROM pg_conversion
    UNION ALL SELECT xmin FROM pg_language
    UNION ALL SELECT xmin FROM pg_event_trigger
    UNION ALL SELECT xmin FROM pg_seclabel
    UNION ALL SELECT xmin FROM pg_ts_config
    UNION ALL SELECT xmin FROM pg_ts_config_map
    UNION ALL SELECT xmin FROM pg_ts_dict
    UNION ALL SELECT xmin FROM pg_foreign_data_wrapper
    UNION ALL SELECT xmin FROM pg_foreign_server
    UNION ALL SELECT xmin FROM pg_foreign_table)
SELECT concat_ws(' ',
    (SELECT count(*) || ' ' || sum(hashtextextended(xmin::text, 0)) FROM versions),
    (SELECT sum(hashtextextended(acl, 0)) FROM pieces),
    (SELECT sum(hashtextextended(ROW(oid, relname, relnamespace, relowner, relacl, relpersistence, relam, reloftype,
                                     CASE WHEN relkind NOT IN ('r', 'p') THEN reloptions END)::text, 0)) FROM relations),
    (SELECT sum(hashtextextended(ROW(umid, umoptions)::text, 0)) FROM pg_user_mappings),
    (SELECT sum(hashtextextended(ROW(rolname, rolsuper, pg_has_role(oid, 'MEMBER'), pg_has_role(oid, 'USAGE'))::text, 0)) FROM pg_roles),
    (SELECT hashtextextended(ROW(datacl, ARRAY(SELECT ROW(setrole, setconfig) FROM pg_db_role_setting
                                               WHERE setdatabase = d.oid ORDER BY setrole))::text, 0)
     FROM pg_database d WHERE datname = current_database())) AS objects,
  concat_ws(' ',
    (SELECT count(*) || ' ' || sum(hashtextextended(xmin::text, 0)) FROM pieces WHERE is_detail),
    (SELECT sum(hashtextextended(ROW(r.oid, r.reloptions, toast.reloptions, r.relreplident, r.relrowsecurity,
                                     r.relforcerowsecurity)::text, 0))
     FROM relations r LEFT JOIN pg_class toast ON toast.oid = r.reltoastrelid)) AS details,
  -- Every later change is by this transaction or a later one.
  pg_snapshot_xmin(pg_current_snapshot())::xid::text AS horizon
