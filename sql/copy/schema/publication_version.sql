-- Asked of the source just before its catalog: the transactions that the look will have seen, and a
-- text that changes when publication $1 does.
SELECT pg_current_snapshot()::text AS snapshot,
       (SELECT concat_ws(' ', oid, xmin, (SELECT sum(objid::int8) FROM pg_depend
                                          WHERE (refclassid, refobjid) = (p.tableoid, p.oid)))
        FROM pg_publication p WHERE oid = $1) AS version
