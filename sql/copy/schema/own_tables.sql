-- Those of the tables $1 that the mirror has made, by itself or through an extension, and those that
-- it has filled as partitions, under whatever name.
SELECT name FROM unnest($1::text[]) name
WHERE to_regclass(name) IN (
    SELECT to_regclass(identity) FROM walstep.objects WHERE kind = 'TABLE' AND made_from IS NOT NULL
  UNION ALL
    SELECT d.objid::regclass
    FROM walstep.objects made
    JOIN pg_extension e ON made.identity IN (e.extname, quote_ident(e.extname))
    JOIN pg_depend d ON (d.refclassid, d.refobjid, d.classid, d.deptype) = (e.tableoid, e.oid, 'pg_class'::regclass, 'e')
    WHERE made.kind = 'EXTENSION')
   OR EXISTS (SELECT FROM pg_partition_ancestors(to_regclass(name)) JOIN walstep.tables ON copy_oid = relid::oid
              WHERE relid <> to_regclass(name) AND state <> 'new')
