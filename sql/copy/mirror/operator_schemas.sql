-- USING, CASE, NULLIF and IS DISTINCT FROM find their `=` by the search_path, and pg_dump cannot name
-- its schema. For each object that uses an `=` which is not Postgres's own: the path that finds it.
-- What is part of a view, a table, a domain or a constraint counts for that too.
SELECT user_of.class, user_of.oid, string_agg(DISTINCT o.oprnamespace::regnamespace::text, ', ') AS path
FROM pg_operator o
JOIN pg_depend d ON (d.refclassid, d.refobjid) = (o.tableoid, o.oid)
CROSS JOIN LATERAL (
    SELECT d.classid, d.objid
    UNION SELECT 'pg_class'::regclass, ev_class FROM pg_rewrite WHERE (tableoid, oid) = (d.classid, d.objid) AND rulename = '_RETURN'
    UNION SELECT 'pg_class'::regclass, adrelid FROM pg_attrdef WHERE (tableoid, oid) = (d.classid, d.objid)
    UNION SELECT CASE conrelid WHEN 0 THEN 'pg_type' ELSE 'pg_class' END::regclass, greatest(conrelid, contypid)
          FROM pg_constraint WHERE (tableoid, oid) = (d.classid, d.objid) AND contype = 'c'
    UNION SELECT refclassid, refobjid FROM pg_depend
          WHERE (classid, objid, deptype, refclassid) = (d.classid, d.objid, 'i', 'pg_constraint'::regclass)
) user_of (class, oid)
WHERE o.oprname = '=' AND o.oid >= 16384 AND o.oprnamespace <> 'pg_catalog'::regnamespace
  AND d.classid NOT IN ('pg_amop'::regclass, 'pg_operator'::regclass)
GROUP BY 1, 2
