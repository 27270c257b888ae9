-- The publication named $1, as JSON. Its schemas are found through pg_depend, since 14 lacks their catalog.
SELECT to_json(found)::text FROM (
SELECT oid::int8,
       pubname AS name,
       pubinsert AND pubupdate AND pubdelete AND pubtruncate AS all_operations,
       pubupdate OR pubdelete AS needs_identity,
       puballtables AS all_tables,
       ARRAY(SELECT n.nspname::text
             FROM pg_depend tie
             JOIN pg_depend member ON (member.classid, member.objid) = (tie.classid, tie.objid)
             JOIN pg_namespace n ON (member.refclassid, member.refobjid) = ('pg_namespace'::regclass, n.oid)
             WHERE (tie.refclassid, tie.refobjid) = ('pg_publication'::regclass, p.oid)) AS schemas,
       pg_has_role(pubowner, 'USAGE') AND NOT pg_is_in_recovery() AS alterable,
       coalesce(obj_description(oid, 'pg_publication'), '') AS comment
FROM pg_publication p
WHERE pubname = $1) found
