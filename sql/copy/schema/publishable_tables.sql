-- The tables that publication $1 may cover, among the OIDs $2 unless that is null.
-- pg_publication_tables would wait for their locks.
WITH RECURSIVE listed (class, oid) AS MATERIALIZED (
    SELECT member.refclassid, member.refobjid
    FROM pg_depend tie JOIN pg_depend member USING (classid, objid)
    WHERE (tie.refclassid, tie.refobjid) = ('pg_publication'::regclass, $1)),
covered (oid) AS (
    SELECT oid FROM pg_class
    WHERE relkind IN ('r', 'p') AND oid >= 16384 AND relpersistence = 'p'
      AND ((SELECT puballtables FROM pg_publication WHERE oid = $1)
           OR ('pg_class'::regclass::oid, oid) IN (TABLE listed)
           OR ('pg_namespace'::regclass::oid, relnamespace) IN (TABLE listed))
  UNION
    SELECT inhrelid FROM covered JOIN pg_inherits ON inhparent = covered.oid)
SELECT oid FROM covered WHERE coalesce(oid = ANY ($2::oid[]), true)
