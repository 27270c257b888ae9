-- The relations that a role besides the owner may use, and the functions that such a role may run
-- with the owner's rights: each with the statement that stops it. With $1, only those that this
-- transaction has made. An extension looks after its own.
WITH grants (class, oid, what, owner, acl) AS (
    SELECT tableoid, oid, 'TABLE', relowner, relacl FROM pg_class WHERE relacl IS NOT NULL AND oid >= 16384
  UNION ALL
    SELECT c.tableoid, c.oid, 'TABLE', relowner, attacl FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE NOT $1 AND attacl IS NOT NULL AND c.oid >= 16384
  UNION ALL
    SELECT tableoid, oid, 'ROUTINE', proowner, coalesce(proacl, acldefault('f', proowner)) FROM pg_proc
    WHERE prosecdef AND oid >= 16384)
SELECT class, oid, format('REVOKE ALL ON %s %s FROM %s CASCADE;', what, (pg_identify_object(class, oid, 0)).identity,
           string_agg(DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, ', ')) AS revoke
FROM grants, aclexplode(acl)
WHERE grantee <> owner
  AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (class, oid, 'e'))
  AND (NOT $1 OR EXISTS (SELECT FROM pg_depend d
                         WHERE (classid, objid, refclassid) = (class, oid, 'pg_namespace'::regclass)
                           AND d.xmin = pg_current_xact_id_if_assigned()::xid))
GROUP BY class, oid, what
